import type { Config } from "../checkpoint/config.js";
import { lengthOf, type Range, span } from "../checkpoint/range.js";
import { LATENT_SIZE_MULTIPLE, type LatentAttentionOp, type Norm, type Rope, type Tensor } from "../program/ops.js";
import type { Recorder } from "../program/recorder.js";
import { dequantized } from "../quant/dequantize.js";
import { readKvScales, UNIT_KV_SCALES } from "../quant/kv-scales.js";
import { type Piece, wholePiece } from "../quant/layout.js";
import type { Block } from "./decoder.js";
import { rmsNorm } from "./norm.js";
import { splitHeads } from "./partition.js";
import { InputProjections, OutputProjection } from "./projections.js";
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

/** DeepSeek's multi-head latent attention, split by heads. Every rank computes and caches the whole latent. */
export class LatentAttention implements Block {
  private readonly norm: Norm;
  private readonly inputs: InputProjections;
  private readonly queries?: { norm: Norm; linear: InputProjections };
  private readonly op: Omit<LatentAttentionOp, "queries" | "compressed" | "output">;
  private readonly output: OutputProjection;

  constructor(shard: Shard, { name, norm, hidden, shape, scale, rope, bias = false }: LatentAttentionSpec) {
    const { queryRank, latentSize, keySize, ropeSize, valueSize } = shape;
    const heads = splitHeads(shape.heads, shape.heads, shard.group).queries;
    const ofHeads = (size: number): Range => span(heads.start * size, lengthOf(heads) * size);
    const whole = (module: string, rows: number): Piece =>
      wholePiece(shard.modules.linear(`${name}.${module}`, { rows, columns: hidden }, bias));
    const byHead = (module: string, size: number, columns: number): Piece => ({
      source: shard.modules.linear(`${name}.${module}`, { rows: shape.heads * size, columns }, false),
      rows: ofHeads(size),
      targetRow: 0,
    });

    this.norm = norm;
    this.inputs = new InputProjections(shard, [
      [queryRank ? whole("q_a_proj", queryRank) : byHead("q_proj", keySize + ropeSize, hidden)],
      [whole("kv_a_proj_with_mqa", latentSize + ropeSize)],
    ]);
    if (queryRank) {
      this.queries = {
        norm: rmsNorm(shard, `${name}.q_a_layernorm`, queryRank, INNER_EPSILON),
        linear: new InputProjections(shard, [[byHead("q_b_proj", keySize + ropeSize, queryRank)]]),
      };
    }

    const { pool, dtype, blockSize } = shard.cache;
    // The latent is both key and value, so the key's scale serves for all of it.
    const scales = dtype === "f8" ? readKvScales(shard.modules.checkpoint, name) : UNIT_KV_SCALES;
    shard.cache.scales.push(scales);
    // Kernels multiply by its transpose too, which no format's scales suit.
    const stored = byHead("kv_b_proj", keySize + valueSize, latentSize);
    const expansion = {
      rows: lengthOf(stored.rows),
      pieces: [{ ...stored, source: dequantized(stored.source) }],
      columns: span(0, latentSize),
    };
    this.op = {
      op: "latentAttention",
      ...{ heads: lengthOf(heads), keySize, ropeSize, valueSize, rope, scale, blockSize },
      latentNorm: rmsNorm(shard, `${name}.kv_a_layernorm`, latentSize, INNER_EPSILON),
      expansion: shard.weights.asStored(expansion).weight,
      cache: pool.reserve(dtype, blockSize * (latentSize + ropeSize)),
      cacheScale: scales.keyScale,
      drafts: shard.alwaysDrafts,
    };

    const output = shard.modules.linear(`${name}.o_proj`, { rows: hidden, columns: shape.heads * valueSize }, bias);
    this.output = new OutputProjection(shard, output, ofHeads(valueSize));
  }

  forward(recorder: Recorder, hidden: Tensor, gain: number): Tensor {
    const [first, compressed] = this.inputs.forward(recorder, hidden, this.norm);
    const queries = this.queries ? this.queries.linear.forward(recorder, first, this.queries.norm)[0] : first;
    const attend = (output: Tensor): void => recorder.add({ ...this.op, queries, compressed, output });
    return this.output.forward(recorder, attend, hidden, gain);
  }
}
