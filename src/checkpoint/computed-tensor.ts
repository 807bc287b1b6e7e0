import type { Range } from "./range.js";
import { type ByteSource, STORED_BYTES, type StoredTensor, type StoredType } from "./stored-tensor.js";

/** A matrix whose rows are made when they are read, so that it takes no memory. */
export function computedTensor(
  name: string,
  dtype: StoredType,
  shape: readonly [rows: number, columns: number],
  rowsOf: (rows: Range) => ArrayBufferView,
): StoredTensor {
  const pitch = shape[1] * STORED_BYTES[dtype];
  const view = (position: number, length: number): Uint8Array => {
    const start = Math.floor(position / pitch);
    const made = rowsOf({ start, end: Math.ceil((position + length) / pitch) });
    return new Uint8Array(made.buffer, made.byteOffset + position - start * pitch, length);
  };
  const source: ByteSource = {
    read: async (position, scratch) => view(position, scratch.length),
    readSync: (position, target) => target.set(view(position, target.length)),
  };
  return { name, dtype, shape, source, position: 0 };
}
