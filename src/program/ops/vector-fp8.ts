import type { Tensor } from "./operands.js";

/** A vector is SCALE_COLUMNS neighbours in a row, or what is left at the row's end. These ops need no step. */
interface VectorFp8Operands {
  /** f32, f16 or bf16 [rows, columns]. Its rows, and those of the codes, start on 16-byte boundaries. */
  values: Tensor;
  /** f8 [rows, columns]. */
  codes: Tensor;
  /** f32 [rows, ceil(columns / SCALE_COLUMNS)]. */
  scales: Tensor;
}

/**
 * scale = max(absmax / 448, 1e-12), and code = value / scale, clamped to ±448 and rounded to nearest even. Both
 * divisions are IEEE's, in FP32. NaN does not count towards absmax, and a quotient that is NaN gets the code 0x7f.
 */
export interface QuantizeVectorsOp extends VectorFp8Operands {
  op: "quantizeVectors";
}

/** value = code · scale in FP32, rounded to nearest even. NaN has every bit set but the sign. */
export interface DequantizeVectorsOp extends VectorFp8Operands {
  op: "dequantizeVectors";
}
