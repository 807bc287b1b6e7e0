import { lengthOf, type Range, span } from "./range.js";

/** The safetensors types that Octavo can read, with their widths in bytes. */
export const STORED_BYTES = { F32: 4, F16: 2, BF16: 2, F8_E4M3: 1, F8_E8M0: 1, U8: 1, I64: 8 } as const;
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
  /** For a tensor of a file, whose type may be one that Octavo does not know. */
  bytes?: number;
}

export function elementCount(shape: readonly number[]): number {
  return shape.reduce((product, size) => product * size, 1);
}

export function byteCount({ dtype, shape }: Pick<StoredTensor, "dtype" | "shape">): number {
  return elementCount(shape) * STORED_BYTES[dtype];
}

function rectangleBytes({ dtype }: StoredTensor, rows: Range, columns: Range): number {
  return lengthOf(rows) * lengthOf(columns) * STORED_BYTES[dtype];
}

/** Reads a rectangle of a matrix and nothing round it. The result has no gap between rows. */
export function readRectangleSync(
  tensor: StoredTensor,
  rows: Range,
  columns: Range,
  target: Uint8Array = new Uint8Array(rectangleBytes(tensor, rows, columns)),
): Uint8Array {
  const width = STORED_BYTES[tensor.dtype];
  const pitch = tensor.shape[1] * width;
  const run = lengthOf(columns) === tensor.shape[1] ? target.length : lengthOf(columns) * width;
  let position = tensor.position + rows.start * pitch + columns.start * width;
  for (let done = 0; done < target.length; done += run, position += pitch) {
    tensor.source.readSync(position, target.subarray(done, done + run));
  }
  return target;
}

export function readWholeRows(tensor: StoredTensor, rows: Range): Uint8Array {
  return readRectangleSync(tensor, rows, span(0, tensor.shape[1]));
}

/** As `readRectangleSync`, in `scratch` or in memory of the source's own. */
export async function readRectangle(
  tensor: StoredTensor,
  rows: Range,
  columns: Range,
  scratch: Uint8Array,
): Promise<Uint8Array> {
  const target = scratch.subarray(0, rectangleBytes(tensor, rows, columns));
  // Part of a row takes less time to read than to hand to the thread pool.
  if (lengthOf(columns) < tensor.shape[1]) return readRectangleSync(tensor, rows, columns, target);
  return tensor.source.read(tensor.position + rows.start * tensor.shape[1] * STORED_BYTES[tensor.dtype], target);
}

function halfToFloat(bits: number): number {
  const sign = bits >> 15 ? -1 : 1;
  const exponent = (bits >> 10) & 31;
  const fraction = (bits & 1023) / 1024;
  if (exponent === 31) return fraction ? Number.NaN : sign * Infinity;
  return exponent ? sign * (1 + fraction) * 2 ** (exponent - 15) : sign * fraction * 2 ** -14;
}

function e4m3ToFloat(code: number): number {
  // With its bits in the places of an F16's, a code is its value / 256.
  return (code & 127) === 127 ? Number.NaN : 256 * halfToFloat(((code & 128) << 8) | ((code & 127) << 7));
}

type Widener = (bytes: Uint8Array, values: Float32Array) => void;

/** Decodes through a table of every code, made at first use. */
function byTable(bits: 8 | 16, decode: (code: number) => number): Widener {
  let cached: Float32Array | undefined;
  return (bytes, values) => {
    cached ??= new Float32Array(2 ** bits).map((_, code) => decode(code));
    const table = cached;
    const codes = bits === 8 ? bytes : new Uint16Array(bytes.buffer);
    for (let index = 0; index < codes.length; index++) values[index] = table[codes[index]];
  };
}

function widenBf16(bytes: Uint8Array, values: Float32Array): void {
  const codes = new Uint16Array(bytes.buffer);
  const bits = new Int32Array(values.buffer, values.byteOffset, codes.length);
  for (let index = 0, count = codes.length | 0; index < count; index++) bits[index] = codes[index] << 16;
}

const WIDENERS: Record<StoredType, Widener> = {
  F32: (bytes, values) => values.set(new Float32Array(bytes.buffer)),
  F16: byTable(16, halfToFloat),
  BF16: widenBf16,
  F8_E4M3: byTable(8, e4m3ToFloat),
  F8_E8M0: byTable(8, (code) => (code === 255 ? Number.NaN : 2 ** (code - 127))),
  U8: (bytes, values) => values.set(bytes),
  I64: (bytes, values) => values.set(Array.from(new BigInt64Array(bytes.buffer), Number)),
};

/** `bytes` must be the whole of its buffer. */
export function widen(
  dtype: StoredType,
  bytes: Uint8Array,
  values: Float32Array = new Float32Array(bytes.length / STORED_BYTES[dtype]),
): Float32Array {
  WIDENERS[dtype](bytes, values);
  return values;
}

/** Reads the whole of a small tensor: a bias, a norm's weights or scales. */
export function readFloats({ dtype, shape, source, position }: StoredTensor): Float32Array {
  const bytes = new Uint8Array(byteCount({ dtype, shape }));
  source.readSync(position, bytes);
  return widen(dtype, bytes);
}
