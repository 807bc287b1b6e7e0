import { DTYPE_BYTES, type DType } from "../../program/ops.js";

/** Row-major elements with no gaps. */
export interface HostTensor {
  dtype: DType;
  rows: number;
  columns: number;
  bytes: Uint8Array;
}

export interface Spread {
  mean: number;
  deviation: number;
}

const UNIT_SPREAD: Spread = { mean: 0, deviation: 1 };

/** A prime above the usual vocabularies, so that a row of logits does not repeat itself. */
const POOL_LENGTH = 163_841;
const pools = new Map<string, Uint8Array>();

/** Scrambles whole numbers into 32 bits. */
export function hash(first: number, second = 0): number {
  let bits = Math.imul(first + 1, 0x9e3779b1) ^ Math.imul(second + 1, 0x85ebca77);
  bits = Math.imul(bits ^ (bits >>> 16), 0x7feb352d);
  bits = Math.imul(bits ^ (bits >>> 15), 0x846ca68b);
  return (bits ^ (bits >>> 16)) >>> 0;
}

/** Bell-shaped with deviation 1, and always within ±3. */
const BELL = Float32Array.from(
  { length: POOL_LENGTH },
  (_, index) => (hash(index, 0) + hash(index, 1) + hash(index, 2)) / 2 ** 31 - 3,
);

/** Cuts off the low bits of FP32, and flushes what is too small to be normal. */
function truncate(bits: number, width: number, mantissaBits: number, bias: number): number {
  const magnitude = ((bits & 0x7fffffff) >>> (23 - mantissaBits)) - ((127 - bias) << mantissaBits);
  return ((bits >>> 31) << (width - 1)) | (magnitude < 1 << mantissaBits ? 0 : magnitude);
}

/** The values must be within the type's range. They are cut, not rounded. */
export function hostTensor(dtype: DType, rows: number, values: Float32Array): HostTensor {
  const bits = new Uint32Array(values.buffer, values.byteOffset, values.length);
  const elements = {
    f32: () => values.slice(),
    i32: () => new Int32Array(values),
    bf16: () => new Uint16Array(bits.map((value) => value >>> 16)),
    f16: () => new Uint16Array(bits.map((value) => truncate(value, 16, 10, 15))),
    u8: () => new Uint8Array(values),
    f8: () => new Uint8Array(bits.map((value) => truncate(value, 8, 3, 7))),
  }[dtype]();
  return { dtype, rows, columns: values.length / rows, bytes: new Uint8Array(elements.buffer) };
}

function poolOf(dtype: DType, { mean, deviation }: Spread): Uint8Array {
  const key = `${dtype} ${mean} ${deviation}`;
  let pool = pools.get(key);
  if (!pool) {
    const values = BELL.map((value) => mean + deviation * value);
    pool = hostTensor(dtype, 1, values).bytes;
    pools.set(key, pool);
  }
  return pool;
}

/**
 * Rows with the same seed are the same. Each is a stretch of one pool of numbers, which makes large tensors as quick
 * as copying. The seed also picks the row's spread.
 */
export function randomRows(
  dtype: DType,
  rows: number,
  columns: number,
  seedOf: (row: number) => number,
  spreads: readonly Spread[] = [UNIT_SPREAD],
): HostTensor {
  const rowBytes = columns * DTYPE_BYTES[dtype];
  const bytes = new Uint8Array(rows * rowBytes);
  const sources = spreads.map((spread) => poolOf(dtype, spread));
  for (let row = 0; row < rows; row++) {
    const seed = seedOf(row);
    const pool = sources[seed % sources.length];
    let start = (hash(seed) % POOL_LENGTH) * DTYPE_BYTES[dtype];
    for (let done = 0; done < rowBytes; start = 0) {
      const piece = pool.subarray(start, start + rowBytes - done);
      bytes.set(piece, row * rowBytes + done);
      done += piece.length;
    }
  }
  return { dtype, rows, columns, bytes };
}

export function randomTensor(dtype: DType, rows: number, columns: number, seed: number, spread?: Spread): HostTensor {
  return randomRows(dtype, rows, columns, (row) => hash(seed, row), spread && [spread]);
}
