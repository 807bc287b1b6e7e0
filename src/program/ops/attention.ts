import type { Norm, Tensor } from "./operands.js";

/**
 * Rotates dimensions (i, i + pairs) by position · frequencies[i] (an FP32 product), and multiplies them by `gain`.
 * Any later dimensions of the head stay as they are.
 */
export interface Rope {
  /** f32 [1, pairs], with at most headSize / 2 pairs. */
  frequencies: Tensor;
  gain: number;
}

/** Normalises and rotates queries and keys, appends keys and values to the paged cache, and attends causally. */
export interface AttentionOp {
  op: "attention";
  /** Each row starts with `heads` queries, `kvHeads` keys and `kvHeads` values. The op may overwrite it. */
  qkv: Tensor;
  /** The values are followed by `heads` gates, whose sigmoids multiply the output. */
  gated?: boolean;
  heads: number;
  kvHeads: number;
  headSize: number;
  /** Query head h reads KV head floor((h + groupOffset) / groupSize): a rank may start inside a group. */
  groupSize: number;
  groupOffset: number;
  /** RMS norms over one head, before the rotation. */
  queryNorm?: Norm;
  keyNorm?: Norm;
  rope?: Rope;
  /** Multiplies the scores. */
  scale: number;
  /** A query sees this many keys, its own included; 0 means all. */
  window: number;
  /** [blocks, 2 · kvHeads · blockSize · headSize], in the activations' type or f8. The order in a row is private. */
  cache: Tensor;
  /** A power of two. */
  blockSize: number;
  /** An f8 cache holds key / keyScale and value / valueScale. Both are 1 for other caches. */
  keyScale: number;
  valueScale: number;
  /** [rows, heads · headSize], in the activations' type, or f8 holding value / outputScale. */
  output: Tensor;
  outputScale?: number;
}
