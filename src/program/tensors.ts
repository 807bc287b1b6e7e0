import type { BufferId, DType, Matrix, Tensor } from "./ops.js";
import { DTYPE_BYTES, F8_GROUP_COLUMNS, FP4_GROUP_COLUMNS } from "./ops.js";

/** Device buffers start on this boundary, and so does every tensor that shares a buffer with others. */
export const BUFFER_ALIGNMENT = 256;

export function roundUp(value: number, multiple: number): number {
  return Math.ceil(value / multiple) * multiple;
}

/** With no gap between rows. */
export function denseTensor(buffer: BufferId, dtype: DType, rows: number, columns: number, offset = 0): Tensor {
  return { buffer, offset, dtype, rows, columns, stride: columns };
}

export function sliceColumns(tensor: Tensor, start: number, columns: number): Tensor {
  return { ...tensor, offset: tensor.offset + start * DTYPE_BYTES[tensor.dtype], columns };
}

const WEIGHT_BYTES = {
  ...DTYPE_BYTES,
  sparseF8: 1 / 2 + 1 / 8,
  fp4: 1 / 2 + 1 / FP4_GROUP_COLUMNS,
  groupedF8: 1 + 4 / F8_GROUP_COLUMNS,
};

/** With 2:4 places and group scales, and without a back end's padding. */
export function matrixBytes({ dtype, rows, columns }: Omit<Matrix, "buffer">): number {
  return rows * columns * WEIGHT_BYTES[dtype];
}

export function tensorBytes({ dtype, rows, stride }: Tensor): number {
  return rows * stride * DTYPE_BYTES[dtype];
}
