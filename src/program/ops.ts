/** The contract between TypeScript and both back ends. native/core/ops.h mirrors it field for field. */

/** `f8` is E4M3: no infinity, largest value 448. */
export type DType = "f32" | "f16" | "bf16" | "f8" | "i32";

export const DTYPE_BYTES: Readonly<Record<DType, number>> = { f32: 4, f16: 2, bf16: 2, f8: 1, i32: 4 };

export type BufferId = number;

/** A row-major view of a buffer. Rows of activations start on 16-byte boundaries. A vector has one row. */
export interface Tensor {
  buffer: BufferId;
  /** In bytes. */
  offset: number;
  dtype: DType;
  rows: number;
  columns: number;
  /** Elements from one row to the next. */
  stride: number;
}

/** Weights [rows out, columns in] in the back end's own layout: zero until `pack` ops fill them. */
export interface Matrix {
  buffer: BufferId;
  dtype: DType;
  /** A multiple of MATRIX_ROW_MULTIPLE. */
  rows: number;
  /** A multiple of ROW_GROUP. */
  columns: number;
}

export const MATRIX_ROW_MULTIPLE = 16;
/** Rows that share block scales, and the run in which gate and up rows alternate. */
export const ROW_GROUP = 8;
/** Columns that share a block scale. */
export const SCALE_COLUMNS = 128;

export type WeightScales =
  /** f32 [1, rows]. */
  | { granularity: "row"; values: Tensor }
  /** f32 [rows / ROW_GROUP, ceil(columns / SCALE_COLUMNS)], with no gap between rows. */
  | { granularity: "block"; values: Tensor };

/** A token's scale is max(absmax, 1e-10) / 448. */
export type InputQuantization = { granularity: "static"; scale: number } | { granularity: "token" };

/** Vectors are f32 [1, columns]. Only `layer` subtracts the mean and has a bias. */
export interface Norm {
  kind: "rms" | "layer";
  weight: Tensor;
  bias?: Tensor;
  epsilon: number;
}

export type Activation = "silu" | "gelu" | "geluTanh" | "relu";

/** Which of the step's counts says how many rows are live. The other rows may hold anything, NaN included. */
export type Extent = "tokens" | "outputs";

/**
 * Load time: copies `columnCount` columns of every source row, from `sourceColumn` on, into a matrix.
 * Source row i lands in row `row + floor(i / ROW_GROUP) * groupSpacing + i % ROW_GROUP`, from `column` on.
 * Values round to nearest even. An f8 source needs an f8 matrix, and keeps its codes.
 */
export interface PackOp {
  op: "pack";
  source: Tensor;
  /** The source is stored [columns, rows]. Every other field speaks of it as [rows, columns]. */
  transposed: boolean;
  sourceColumn: number;
  columnCount: number;
  matrix: Matrix;
  row: number;
  /** ROW_GROUP, or twice that to alternate with another source. */
  groupSpacing: number;
  column: number;
  /**
   * Required when a wider source goes into an f8 matrix: f32 [1, matrix.rows]. Each row written gets
   * scale = max(absmax of the whole source row / 448, 1e-12), and holds value / scale.
   */
  scales?: Tensor;
}

/** Writes the step's new tokens into the history, then output = gain · table[token] + positions[position]. */
export interface EmbedOp {
  op: "embed";
  /** i32 [slots, longest sequence]. */
  history: Tensor;
  /** Row r is token `firstToken + r`. A token outside the table gives zeros. */
  table: Matrix;
  firstToken: number;
  gain: number;
  positions?: Matrix;
  output: Tensor;
}

/**
 * output = residual + gain · activation(norm(input) · weightᵀ · scales + bias), in FP32 until the one rounding
 * to the output's type. The output overlaps neither the input nor the residual.
 */
export interface LinearOp {
  op: "linear";
  extent: Extent;
  /** [rows, weight.columns]. f8 only with static quantisation and no norm: it is then already divided by the scale. */
  input: Tensor;
  norm?: Norm;
  /** Multiply in FP8. Only for f8 weights on a device with `fp8Activations`. */
  quantize?: InputQuantization;
  weight: Matrix;
  /** Present exactly when the weight is f8. */
  scales?: WeightScales;
  /** f32 [1, weight.rows]. */
  bias?: Tensor;
  activation?: Activation;
  /** Weight rows alternate ROW_GROUP gate rows and ROW_GROUP up rows, giving activation(gate) · up at half the width. */
  gated: boolean;
  gain: number;
  /** Has the output's type and shape. */
  residual?: Tensor;
  /** The activations' type, f32, or f8 holding value / outputScale. */
  output: Tensor;
  outputScale?: number;
}

/** Rotates pairs (i, i + headSize / 2) by position · frequencies[i] (an FP32 product), and multiplies by `gain`. */
export interface Rope {
  /** f32 [1, headSize / 2]. */
  frequencies: Tensor;
  gain: number;
}

/** Normalises and rotates queries and keys, appends keys and values to the paged cache, and attends causally. */
export interface AttentionOp {
  op: "attention";
  /** Each row starts with `heads` queries, `kvHeads` keys and `kvHeads` values. The op may overwrite it. */
  qkv: Tensor;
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

/** Adds a vector to each live token row, in place. No model does this: it is what a fused bias is timed against. */
export interface AddBiasOp {
  op: "addBias";
  tensor: Tensor;
  /** f32 [1, tensor.columns]. */
  bias: Tensor;
}

/** Copies the token row that each of the step's outputs names. */
export interface SelectOutputsOp {
  op: "selectOutputs";
  input: Tensor;
  output: Tensor;
}

/** Sums live token rows over all ranks, in place. Every rank ends with the same bits. */
export interface AllReduceOp {
  op: "allReduce";
  /** No gap between rows. */
  tensor: Tensor;
}

/** Sets each rank's live output rows side by side, in rank order. */
export interface AllGatherOp {
  op: "allGather";
  /** f32, with no gap between rows. */
  input: Tensor;
  output: Tensor;
}

/**
 * Writes one result for each output of the step, and each drawn token into the history after its row's position.
 *
 * A draw applies, in order: allowed tokens and the mask, logit biases, the repetition penalty (prompt and reply),
 * frequency and presence penalties (reply only), temperature, min-p, top-k, then top-p over what is left; ties at a
 * cut are kept. The op leaves the logits as they are.
 * It takes the largest logit / temperature + noise(seed, the row's position, token). Temperature 0 takes the largest
 * logit. Equal values go to the lower id. Logprobs and ranks come from the logits as given.
 */
export interface SampleOp {
  op: "sample";
  /** f32. Columns from `vocabulary` on are padding. */
  logits: Tensor;
  vocabulary: number;
  history: Tensor;
}

export type Op =
  PackOp | EmbedOp | LinearOp | AttentionOp | SelectOutputsOp | AllReduceOp | AllGatherOp | SampleOp | AddBiasOp;
