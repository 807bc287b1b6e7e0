import type { Rope } from "./attention.js";
import type { Matrix, Norm, Tensor } from "./operands.js";

/** Each of the op's four sizes is a multiple of this. */
export const LATENT_SIZE_MULTIPLE = 16;

/**
 * Multi-head latent attention. Each token adds its normalised latent and its one rotated key to the paged cache.
 * A head's key is its `keySize` rows of expansion · latent, followed by the rotated key, and its value is its other
 * rows. Attention is causal. Kernels may fold the expansion into the queries and the outputs instead.
 */
export interface LatentAttentionOp {
  op: "latentAttention";
  /** [rows, heads · (keySize + ropeSize)]. The op may overwrite it. */
  queries: Tensor;
  /** [rows, expansion.columns + ropeSize]: the latent, then the key to rotate. */
  compressed: Tensor;
  heads: number;
  keySize: number;
  ropeSize: number;
  valueSize: number;
  /** An RMS norm. */
  latentNorm: Norm;
  /** Here it rotates neighbours (2i, 2i + 1), in the last `ropeSize` dimensions. */
  rope?: Rope;
  /** [heads · (keySize + valueSize), latent size], in the activations' type. */
  expansion: Matrix;
  /** Multiplies the scores. */
  scale: number;
  /** [blocks, blockSize · compressed.columns], in the activations' type or f8. The order in a row is private. */
  cache: Tensor;
  /** A power of two. */
  blockSize: number;
  /** An f8 cache holds value / cacheScale. It is 1 for other caches. */
  cacheScale: number;
  /** Sequences are expected to bring drafts. It only guides a graph, whose kernels are picked before its steps. */
  drafts: boolean;
  /** [rows, heads · valueSize], in the activations' type. */
  output: Tensor;
}
