/** `f8` is E4M3: no infinity, largest value 448. */
export type DType = "f32" | "f16" | "bf16" | "f8" | "i32" | "u8";

export const DTYPE_BYTES: Readonly<Record<DType, number>> = { f32: 4, f16: 2, bf16: 2, f8: 1, i32: 4, u8: 1 };

/**
 * Types that only matrices have. `sparseF8` holds two f8 codes for every four columns, and their places. `fp4` holds
 * E2M1 codes, and an f8 scale that is not negative for every FP4_GROUP_COLUMNS of them. `groupedF8` holds f8
 * codes, and an f32 scale for every F8_GROUP_COLUMNS.
 */
export type CompressedType = "sparseF8" | "fp4" | "groupedF8";
export type MatrixType = DType | CompressedType;

export const FP4_GROUP_COLUMNS = 16;
export const F8_GROUP_COLUMNS = 32;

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
  dtype: MatrixType;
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
