import type { HostTensor } from "../../../src/bench/kernels/random.js";
import type { HostNorm } from "../../../src/bench/kernels/testbed.js";
import type { DType } from "../../../src/program/ops.js";
import { roundTo } from "../../support/stored-tensors.js";

function valueTable(exponentBits: number, mantissaBits: number) {
  const magnitudes = 2 ** (exponentBits + mantissaBits);
  const bias = 2 ** (exponentBits - 1) - 1;
  // E4M3 gives up only its last code to NaN, where the others give up their last exponent.
  const firstSpecial = magnitudes - (exponentBits === 4 ? 1 : 2 ** mantissaBits);
  return Float32Array.from({ length: 2 * magnitudes }, (_, code) => {
    const magnitude = code % magnitudes;
    if (magnitude >= firstSpecial) return Number.NaN;
    const exponent = magnitude >> mantissaBits;
    const fraction = (magnitude % 2 ** mantissaBits) / 2 ** mantissaBits;
    const value = exponent === 0 ? fraction * 2 ** (1 - bias) : (1 + fraction) * 2 ** (exponent - bias);
    return code < magnitudes ? value : -value;
  });
}

const VALUES = { f8: valueTable(4, 3), f16: valueTable(5, 10), bf16: valueTable(8, 7) };
const STORED_TYPES = { f8: "F8_E4M3", f16: "F16", bf16: "BF16", f32: "F32", i32: "F32", u8: "F32" } as const;

export function valuesOf({ dtype, bytes }: Pick<HostTensor, "dtype" | "bytes">): Float32Array {
  const { buffer, byteOffset, length } = bytes;
  if (dtype === "f32") return new Float32Array(buffer, byteOffset, length / 4);
  if (dtype === "i32") return new Float32Array(new Int32Array(buffer, byteOffset, length / 4));
  if (dtype === "u8") return new Float32Array(bytes);
  const codes = dtype === "f8" ? bytes : new Uint16Array(buffer, byteOffset, length / 2);
  const table = VALUES[dtype];
  const values = new Float32Array(codes.length);
  for (let index = 0; index < codes.length; index++) values[index] = table[codes[index]];
  return values;
}

export function rowOf(tensor: HostTensor, row: number) {
  const length = tensor.bytes.length / tensor.rows;
  return valuesOf({ dtype: tensor.dtype, bytes: tensor.bytes.subarray(row * length, (row + 1) * length) });
}

const E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6];

/** code · group scale, for one row. */
export function fp4RowOf(codes: HostTensor, groupScales: HostTensor, row: number) {
  const [bytes, scales] = [rowOf(codes, row), rowOf({ ...groupScales, dtype: "f8" }, row)];
  return Float32Array.from({ length: 2 * bytes.length }, (_, column) => {
    return E2M1[(bytes[column >> 1] >> (4 * (column % 2))) & 15] * scales[column >> 4];
  });
}

export function groupedRowOf(codes: HostTensor, groupScales: HostTensor, row: number) {
  const scales = rowOf(groupScales, row);
  return rowOf(codes, row).map((code, column) => code * scales[column >> 5]);
}

export function rounded(dtype: DType, values: ArrayLike<number>) {
  return roundTo(STORED_TYPES[dtype], new Float32Array(values));
}

export function largestMagnitude(values: Iterable<number>) {
  let largest = 0;
  for (const value of values) largest = Math.max(largest, Math.abs(value));
  return largest;
}

export function normalized(values: ArrayLike<number>, norm?: HostNorm) {
  const row = new Float64Array(values);
  if (!norm) return row;
  const mean = norm.kind === "layer" ? row.reduce((sum, value) => sum + value, 0) / row.length : 0;
  const variance = row.reduce((sum, value) => sum + (value - mean) ** 2, 0) / row.length;
  const weight = valuesOf(norm.weight);
  const bias = norm.bias && valuesOf(norm.bias);
  return row.map((value, i) => ((value - mean) / Math.sqrt(variance + norm.epsilon)) * weight[i] + (bias?.[i] ?? 0));
}

/** The typical relative error of rounding to bf16, its largest, and that of a few FP32 operations. */
export const BF16_TYPICAL = 2 ** -9;
export const BF16_LARGEST = 2 ** -8;
export const F32_SLACK = 2 ** -21;
/** Independent errors add in squares, and a result may be off by this many times their typical sum. */
export const DEVIATIONS = 6;

/** Values as a kernel may hold them: each is off by about its doubt. */
export interface Uncertain {
  values: Float64Array;
  doubts: Float64Array;
}

export function withinShare(values: Float64Array, share: number): Uncertain {
  return { values, doubts: values.map((value) => Math.abs(value) * share) };
}

/** scale · f8(value / scale). A value within `slack` of a rounding boundary may go either way. */
export function quantized(values: Float64Array, scaleAt: (index: number) => number, slack: number): Uncertain {
  const [low, high] = [1 - slack, 1 + slack].map((nudge) =>
    rounded(
      "f8",
      values.map((value, i) => (value * nudge) / scaleAt(i)),
    ),
  );
  return {
    values: values.map((_, i) => ((low[i] + high[i]) / 2) * scaleAt(i)),
    doubts: values.map((_, i) => (Math.abs(high[i] - low[i]) / 2) * scaleAt(i)),
  };
}
