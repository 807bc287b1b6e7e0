import { lengthOf, type Range, span } from "../checkpoint/range.js";
import type { AttentionOp, Norm, Tensor } from "../program/ops.js";
import type { AttentionArguments, Recorder } from "../program/recorder.js";
import { readKvScales, UNIT_KV_SCALES } from "../quant/kv-scales.js";
import { leadingZeros, type Piece } from "../quant/layout.js";
import type { StoredLinear } from "../quant/reader.js";
import type { Block } from "./decoder.js";
import { ColumnParallelLinear, RowParallelLinear } from "./linear.js";
import { splitHeads } from "./partition.js";
import type { Shard } from "./shard.js";

export interface HeadShape {
  heads: number;
  kvHeads: number;
  headSize: number;
}

/** Where the heads of one kind are stored: head h starts at row `firstRow + h · pitch`. */
export interface HeadRows {
  source: StoredLinear;
  firstRow?: number;
  /** By default, the head size. */
  pitch?: number;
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
  norm: Norm;
  qkv: QueryKeyValue;
  /** A gate for each query head. Its sigmoid multiplies the head's output. */
  gate?: HeadRows;
  output: StoredLinear;
}

function headPieces(rows: HeadRows, heads: Range, headSize: number, targetHead: number): Piece[] {
  const { source, firstRow = 0, pitch = headSize } = rows;
  const run = pitch === headSize ? lengthOf(heads) : 1;
  return Array.from({ length: lengthOf(heads) / run }, (_, index) => ({
    source,
    rows: span(firstRow + (heads.start + index) * pitch, run * headSize),
    targetRow: (targetHead + index) * headSize,
  }));
}

/** Causal self-attention, split by heads. */
export class Attention implements Block {
  private readonly norm: Norm;
  private readonly qkv: ColumnParallelLinear;
  private readonly output: RowParallelLinear;
  private readonly op: Omit<AttentionArguments, "qkv">;
  /** Where the heads go when the output projection needs zeros in front of them. */
  private readonly paddedHeads?: Tensor;

  constructor(shard: Shard, { name, norm, qkv: [query, key, value], gate, output, ...spec }: AttentionSpec) {
    const { headSize } = spec;
    const { queries, keys, ...grouping } = splitHeads(spec.heads, spec.kvHeads, shard.group);
    const [heads, kvHeads] = [lengthOf(queries), lengthOf(keys)];
    const pieces = [
      ...headPieces(query, queries, headSize, 0),
      ...headPieces(key, keys, headSize, heads),
      ...headPieces(value, keys, headSize, heads + kvHeads),
      ...(gate ? headPieces(gate, queries, headSize, heads + 2 * kvHeads) : []),
    ];
    this.norm = norm;
    this.qkv = new ColumnParallelLinear(shard, { rows: ((gate ? 2 : 1) * heads + 2 * kvHeads) * headSize, pieces });

    const columns = span(queries.start * headSize, heads * headSize);
    const zeros = leadingZeros(output, columns);
    this.output = new RowParallelLinear(shard, output, columns);
    this.paddedHeads = zeros > 0 ? shard.zeroedActivations(zeros + lengthOf(columns)) : undefined;

    const { pool, dtype, blockSize } = shard.cache;
    const cache = pool.reserve(dtype, 2 * kvHeads * headSize * blockSize);
    const scales = dtype === "f8" ? readKvScales(shard.modules.checkpoint, name) : UNIT_KV_SCALES;
    shard.cache.scales.push(scales);
    const { keyScale, valueScale } = scales;
    this.op = {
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

  /** hidden + gain · attention(norm(hidden)). */
  forward(recorder: Recorder, hidden: Tensor, gain: number): Tensor {
    const qkv = this.qkv.forward(recorder, hidden, this.norm);
    const heads = recorder.attention({ ...this.op, qkv }, this.paddedHeads);
    return this.output.forward(recorder, heads, hidden, gain);
  }
}
