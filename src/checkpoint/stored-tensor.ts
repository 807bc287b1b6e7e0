import { lengthOf, type Range } from "./range.js";

/** The safetensors types that Octavo can read, with their widths in bytes. */
export const STORED_BYTES = { F32: 4, F16: 2, BF16: 2, F8_E4M3: 1, F8_E8M0: 1 } as const;
export type StoredType = keyof typeof STORED_BYTES;

export const FLOAT_TYPES = ["F32", "F16", "BF16"] as const;

export interface ByteSource {
  /** `scratch.length` bytes from `position` on: in `scratch`, or in memory of the source's own. */
  read(position: number, scratch: Uint8Array): Promise<Uint8Array>;
  readSync(position: number, target: Uint8Array): void;
}

/** A row-major tensor that has not been read yet. */
export interface StoredTensor<Type extends string = StoredType> {
  name: string;
  dtype: Type;
  shape: readonly number[];
  source: ByteSource;
  /** Of the first byte, in the source. */
  position: number;
}

export function elementCount(shape: readonly number[]): number {
  return shape.reduce((product, size) => product * size, 1);
}

/** Reads a rectangle of a matrix and nothing round it. The result has no gap between rows. */
export async function readRectangle(
  { dtype, shape, source, position }: StoredTensor,
  rows: Range,
  columns: Range,
  scratch: Uint8Array,
): Promise<Uint8Array> {
  const pitch = shape[1] * STORED_BYTES[dtype];
  const rowBytes = lengthOf(columns) * STORED_BYTES[dtype];
  const first = position + rows.start * pitch + columns.start * STORED_BYTES[dtype];
  const target = scratch.subarray(0, lengthOf(rows) * rowBytes);
  if (rowBytes === pitch) return source.read(first, target);
  // Part of a row takes less time to read than to hand to the thread pool.
  for (let row = 0; row < lengthOf(rows); row++) {
    source.readSync(first + row * pitch, target.subarray(row * rowBytes, (row + 1) * rowBytes));
  }
  return target;
}

function halfToFloat(bits: number): number {
  const sign = bits >> 15 ? -1 : 1;
  const exponent = (bits >> 10) & 31;
  const fraction = (bits & 1023) / 1024;
  if (exponent === 31) return fraction ? Number.NaN : sign * Infinity;
  return exponent ? sign * (1 + fraction) * 2 ** (exponent - 15) : sign * fraction * 2 ** -14;
}

const WIDENERS = {
  F32: (bytes: ArrayBuffer) => new Float32Array(bytes),
  F16: (bytes: ArrayBuffer) => new Float32Array(new Uint16Array(bytes)).map(halfToFloat),
  BF16: (bytes: ArrayBuffer) => new Float32Array(new Uint32Array(new Uint16Array(bytes)).map((x) => x << 16).buffer),
  F8_E8M0: (bytes: ArrayBuffer) =>
    new Float32Array(new Uint8Array(bytes)).map((code) => (code === 255 ? Number.NaN : 2 ** (code - 127))),
};

/** Reads the whole of a small tensor: a bias, a norm's weights or scales. */
export function readFloats({ dtype, shape, source, position }: StoredTensor<keyof typeof WIDENERS>): Float32Array {
  const bytes = new Uint8Array(elementCount(shape) * STORED_BYTES[dtype]);
  source.readSync(position, bytes);
  return WIDENERS[dtype](bytes.buffer);
}
