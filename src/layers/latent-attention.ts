import type { Config } from "../checkpoint/config.js";
import { lengthOf, type Range, span } from "../checkpoint/range.js";
import { LATENT_SIZE_MULTIPLE, type LatentAttentionOp, type Norm, type Rope, type Tensor } from "../program/ops.js";
import type { Recorder } from "../program/recorder.js";
import { sliceColumns } from "../program/tensors.js";
import { dequantized } from "../quant/dequantize.js";
import { storedAlike } from "../quant/device-weights.js";
import { readKvScales, UNIT_KV_SCALES } from "../quant/kv-scales.js";
import { leadingZeros, type MatrixLayout } from "../quant/layout.js";
import type { StoredLinear } from "../quant/stored-linear.js";
import type { Block } from "./decoder.js";
import { ColumnParallelLinear, RowParallelLinear } from "./linear.js";
import { rmsNorm } from "./norm.js";
import { splitHeads } from "./partition.js";
import type { Shard } from "./shard.js";

export interface LatentShape extends Pick<LatentAttentionOp, "heads" | "keySize" | "ropeSize" | "valueSize"> {
  latentSize: number;
  /** The width that queries pass through. Without it they come straight from `q_proj`. */
  queryRank?: number;
}

export interface LatentAttentionSpec {
  /** The module that holds the projections. */
  name: string;
  norm: Norm;
  hidden: number;
  shape: LatentShape;
  scale: number;
  rope?: Rope;
  /** On the projections from and to the residual stream, except `q_proj`. */
  bias?: boolean;
}

const SIZE_LIMIT = { most: 4096 };
/** The norms inside the layer ignore `rms_norm_eps`. */
const INNER_EPSILON = 1e-6;

/** `queryRank` is what the family means by leaving `q_lora_rank` out. */
export function readLatentShape(config: Config, queryRank?: number): LatentShape {
  const size = (key: string, fallback?: number): number => {
    const value = config.count(key, fallback, SIZE_LIMIT);
    if (value % LATENT_SIZE_MULTIPLE === 0) return value;
    throw config.error(key, `is ${value}, which is not a multiple of ${LATENT_SIZE_MULTIPLE}`);
  };
  const ranked = config.has("q_lora_rank") || (queryRank && !config.isNull("q_lora_rank"));
  return {
    heads: config.count("num_attention_heads", undefined, { most: 1024 }),
    queryRank: ranked ? size("q_lora_rank", queryRank) : undefined,
    latentSize: size("kv_lora_rank", 512),
    keySize: size("qk_nope_head_dim", 128),
    ropeSize: size("qk_rope_head_dim", 64),
    valueSize: size("v_head_dim", 128),
  };
}

interface Rows {
  source: StoredLinear;
  rows: Range;
}

/** The queries' first projection and the latent's, as one matrix unless they are stored in different ways. */
class InputProjections {
  private readonly linears: ColumnParallelLinear[];
  private readonly widths: number[];

  constructor(shard: Shard, parts: readonly [Rows, Rows]) {
    const [first, second] = parts.map(({ rows }) => lengthOf(rows));
    const linear = (rows: number, group: readonly Rows[]): ColumnParallelLinear =>
      new ColumnParallelLinear(shard, { rows, pieces: group.map((part, at) => ({ ...part, targetRow: at * first })) });
    this.widths = [first, second];
    this.linears = storedAlike(parts.map(({ source }) => source))
      ? [linear(first + second, parts)]
      : [linear(first, [parts[0]]), linear(second, [parts[1]])];
  }

  forward(recorder: Recorder, hidden: Tensor, norm: Norm): Tensor[] {
    const outputs = this.linears.map((linear) => linear.forward(recorder, hidden, norm));
    const [first, second] = this.widths;
    return outputs.length > 1 ? outputs : [sliceColumns(outputs[0], 0, first), sliceColumns(outputs[0], first, second)];
  }
}

/** DeepSeek's multi-head latent attention, split by heads. Every rank computes and caches the whole latent. */
export class LatentAttention implements Block {
  private readonly norm: Norm;
  private readonly inputs: InputProjections;
  private readonly queries?: { norm: Norm; linear: ColumnParallelLinear };
  private readonly op: Omit<LatentAttentionOp, "queries" | "compressed" | "output">;
  private readonly output: RowParallelLinear;
  /** Where the heads go when the output projection needs zeros in front of them. */
  private readonly paddedHeads?: Tensor;

  constructor(shard: Shard, { name, norm, hidden, shape, scale, rope, bias = false }: LatentAttentionSpec) {
    const { queryRank, latentSize, keySize, ropeSize, valueSize } = shape;
    const heads = splitHeads(shape.heads, shape.heads, shard.group).queries;
    const ofHeads = (size: number): Range => span(heads.start * size, lengthOf(heads) * size);
    const whole = (module: string, rows: number): Rows => ({
      source: shard.modules.linear(`${name}.${module}`, { rows, columns: hidden }, bias),
      rows: span(0, rows),
    });
    const byHead = (module: string, size: number, columns: number): Rows => ({
      source: shard.modules.linear(`${name}.${module}`, { rows: shape.heads * size, columns }, false),
      rows: ofHeads(size),
    });
    const alone = (part: Rows): Omit<MatrixLayout, "columns"> => ({
      rows: lengthOf(part.rows),
      pieces: [{ ...part, targetRow: 0 }],
    });

    this.norm = norm;
    this.inputs = new InputProjections(shard, [
      queryRank ? whole("q_a_proj", queryRank) : byHead("q_proj", keySize + ropeSize, hidden),
      whole("kv_a_proj_with_mqa", latentSize + ropeSize),
    ]);
    if (queryRank) {
      this.queries = {
        norm: rmsNorm(shard, `${name}.q_a_layernorm`, queryRank, INNER_EPSILON),
        linear: new ColumnParallelLinear(shard, alone(byHead("q_b_proj", keySize + ropeSize, queryRank))),
      };
    }

    const { pool, dtype, blockSize } = shard.cache;
    // The latent is both key and value, so the key's scale serves for all of it.
    const scales = dtype === "f8" ? readKvScales(shard.modules.checkpoint, name) : UNIT_KV_SCALES;
    shard.cache.scales.push(scales);
    // Kernels multiply by its transpose too, which no format's scales suit.
    const { source, rows } = byHead("kv_b_proj", keySize + valueSize, latentSize);
    const expansion = { ...alone({ source: dequantized(source), rows }), columns: span(0, latentSize) };
    this.op = {
      op: "latentAttention",
      ...{ heads: lengthOf(heads), keySize, ropeSize, valueSize, rope, scale, blockSize },
      latentNorm: rmsNorm(shard, `${name}.kv_a_layernorm`, latentSize, INNER_EPSILON),
      expansion: shard.weights.asStored(expansion).weight,
      cache: pool.reserve(dtype, blockSize * (latentSize + ropeSize)),
      cacheScale: scales.keyScale,
    };

    const output = shard.modules.linear(`${name}.o_proj`, { rows: hidden, columns: shape.heads * valueSize }, bias);
    const columns = ofHeads(valueSize);
    const zeros = leadingZeros(output, columns);
    this.output = new RowParallelLinear(shard, output, columns);
    this.paddedHeads = zeros > 0 ? shard.zeroedActivations(zeros + lengthOf(columns)) : undefined;
  }

  forward(recorder: Recorder, hidden: Tensor, gain: number): Tensor {
    const [first, compressed] = this.inputs.forward(recorder, hidden, this.norm);
    const queries = this.queries ? this.queries.linear.forward(recorder, first, this.queries.norm) : first;
    const { tokens: rows } = recorder.shape;
    const columns = this.op.heads * this.op.valueSize;
    const heads = this.paddedHeads ? { ...this.paddedHeads, rows } : recorder.activation(rows, columns);
    recorder.add({ ...this.op, queries, compressed, output: sliceColumns(heads, heads.columns - columns, columns) });
    return this.output.forward(recorder, heads, hidden, gain);
  }
}
