import { lengthOf, span } from "../checkpoint/range.js";
import type { AttentionOp, Norm, Tensor } from "../program/ops.js";
import type { Recorder } from "../program/recorder.js";
import { readKvScales, UNIT_KV_SCALES } from "../quant/kv-scales.js";
import type { StoredLinear } from "../quant/stored-linear.js";
import type { Block } from "./decoder.js";
import { type HeadRows, headPieces, listHeads } from "./head-rows.js";
import { ColumnParallelLinear } from "./linear.js";
import { splitHeads } from "./partition.js";
import { OutputProjection } from "./projections.js";
import type { Shard } from "./shard.js";

export interface HeadShape {
  heads: number;
  kvHeads: number;
  headSize: number;
}

export type QueryKeyValue = readonly [HeadRows, HeadRows, HeadRows];

/** One module that holds all the queries, then all the keys, then all the values. */
export function stackedHeads(source: StoredLinear, { heads, kvHeads, headSize }: HeadShape): QueryKeyValue {
  return [{ source }, { source, firstRow: heads * headSize }, { source, firstRow: (heads + kvHeads) * headSize }];
}

export interface AttentionSpec
  extends HeadShape,
    Pick<AttentionOp, "queryNorm" | "keyNorm" | "rope" | "scale" | "window"> {
  /** The module that the checkpoint keeps KV scales under. */
  name: string;
  norm?: Norm;
  qkv: QueryKeyValue;
  /** A gate for each query head. Its sigmoid multiplies the head's output. */
  gate?: HeadRows;
  output: StoredLinear;
}

/** Causal self-attention, split by heads. */
export class Attention implements Block {
  private readonly norm?: Norm;
  private readonly qkv: ColumnParallelLinear;
  private readonly op: Omit<AttentionOp, "qkv" | "output">;
  private readonly output: OutputProjection;

  constructor(shard: Shard, { name, norm, qkv: [query, key, value], gate, output, ...spec }: AttentionSpec) {
    const { headSize } = spec;
    const { queries, keys, ...grouping } = splitHeads(spec.heads, spec.kvHeads, shard.group);
    const [heads, kvHeads] = [lengthOf(queries), lengthOf(keys)];
    const held = [[query, queries], [key, keys], [value, keys], ...(gate ? [[gate, queries] as const] : [])] as const;
    let rows = 0;
    const pieces = held.flatMap(([stored, range]) => {
      const targetRow = rows;
      rows += lengthOf(range) * headSize;
      return headPieces(stored, listHeads(range), headSize, targetRow);
    });
    this.norm = norm;
    this.qkv = new ColumnParallelLinear(shard, { rows, pieces });
    this.output = new OutputProjection(shard, output, span(queries.start * headSize, heads * headSize));

    const { pool, dtype, blockSize } = shard.cache;
    const cache = pool.reserve(dtype, 2 * kvHeads * headSize * blockSize);
    const scales = dtype === "f8" ? readKvScales(shard.modules.checkpoint, name) : UNIT_KV_SCALES;
    shard.cache.scales.push(scales);
    const { keyScale, valueScale } = scales;
    this.op = {
      op: "attention",
      ...spec,
      gated: gate !== undefined,
      heads,
      kvHeads,
      ...grouping,
      cache,
      blockSize,
      keyScale,
      valueScale,
    };
  }

  /** hidden + gain · attention(norm(input)). */
  forward(recorder: Recorder, hidden: Tensor, gain: number, input = hidden): Tensor {
    const qkv = this.qkv.forward(recorder, input, this.norm);
    return this.output.forward(recorder, (output) => recorder.add({ ...this.op, qkv, output }), hidden, gain);
  }
}
