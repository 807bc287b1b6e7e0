import type { Activation, Extent, Matrix, Norm, Tensor } from "./operands.js";

export type WeightScales =
  /** f32 [1, rows]. */
  | { granularity: "row"; values: Tensor }
  /** f32 [rows / ROW_GROUP, ceil(columns / SCALE_COLUMNS)], with no gap between rows. */
  | { granularity: "block"; values: Tensor };

/** A token's scale is max(absmax, 1e-10) / 448. */
export type InputQuantization = { granularity: "static"; scale: number } | { granularity: "token" };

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

/** Adds a vector to each live token row, in place. No model does this: it is what a fused bias is timed against. */
export interface AddBiasOp {
  op: "addBias";
  tensor: Tensor;
  /** f32 [1, tensor.columns]. */
  bias: Tensor;
}
