import type { Activation, Extent, Matrix, Norm, Tensor } from "./operands.js";

/** Grids have no gap between rows, and `runs` is ceil(columns / SCALE_COLUMNS). Compressed types take only `row`. */
export type WeightScales =
  /** f32 [1, rows]. */
  | { granularity: "row"; values: Tensor }
  /** f32 [rows / ROW_GROUP, runs]. */
  | { granularity: "block"; values: Tensor }
  /** f32 [rows / 16, runs · 16]: for each run of columns, the scales of 16 rows side by side. */
  | { granularity: "vector"; values: Tensor };

export type InputQuantization =
  | { granularity: "static"; scale: number }
  /** A token's scale is max(min(absmax, limit), 1e-10) / 448. */
  | { granularity: "token"; limit?: number }
  /** As `quantizeVectors` does. Only with block or vector scales. */
  | { granularity: "vector" };

/**
 * Load time: copies `columnCount` columns of every source row, from `sourceColumn` on, into a matrix.
 * Source row i lands in row `row + floor(i / ROW_GROUP) * groupSpacing + i % ROW_GROUP`, from `column` on.
 * Values round to nearest even. An f8 source keeps its codes, and needs an f8, groupedF8 or sparseF8 matrix.
 *
 * Into a compressed type, the source is not transposed, and the three column fields are multiples of ROW_GROUP.
 */
export interface PackOp {
  op: "pack";
  /** For fp4, u8 with the even column's code in its low half. For sparseF8 with a companion, the codes that are kept. */
  source: Tensor;
  /**
   * The scale of each group: u8 holding f8 for fp4, and f32 for groupedF8. `column` and `sourceColumn` are then equally
   * far into one. For sparseF8, optionally u8 with a bit for each column, lowest first, set where the source has a code.
   */
  companion?: Tensor;
  /**
   * Exactly for compressed types: i32 [1, 1]. Set to 1 if a scale is not finite, or is negative for fp4, or if four
   * columns of sparseF8 have more than two non-zeros, or not two bits set.
   */
  faults?: Tensor;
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
  /**
   * Multiply in FP8. Only for weights with scales, on a device with `fp8Activations`. fp4 takes only `token`, and its
   * weights are then rounded to 8 · f8(code · group scale / 8).
   */
  quantize?: InputQuantization;
  weight: Matrix;
  /** Present exactly when the weight is f8 or of a compressed type. */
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

/** Adds a vector to each live token row, in place. No model does this: it is what a fused bias is timed against. */
export interface AddBiasOp {
  op: "addBias";
  tensor: Tensor;
  /** f32 [1, tensor.columns]. */
  bias: Tensor;
}
