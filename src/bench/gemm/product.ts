import { widen } from "../../checkpoint/stored-tensor.js";
import { DTYPE_BYTES, FP4_GROUP_COLUMNS, type LinearOp, type Tensor } from "../../program/ops.js";
import { FP4_MAGNITUDES } from "../../quant/fp4.js";
import {
  INPUT_PERIOD,
  type LinearCase,
  type LinearData,
  linearData,
  placeLinear,
  WEIGHT_PERIOD,
} from "../kernels/linear-case.js";
import { type HostTensor, hash } from "../kernels/random.js";
import type { Testbed } from "../kernels/testbed.js";

/** The host holds only this many rows of an input, which repeat on the device. */
const HOST_ROWS = 32 * INPUT_PERIOD;
const CHECKED_ROWS = 16;

export function productData(spec: LinearCase): LinearData {
  return linearData({ ...spec, rows: Math.min(spec.rows, HOST_ROWS) });
}

function rowOffset(tensor: Tensor, row: number): number {
  return tensor.offset + row * tensor.stride * DTYPE_BYTES[tensor.dtype];
}

/** Its output starts as zeros. */
export function placeProduct(bed: Testbed, spec: LinearCase, data: LinearData): LinearOp {
  const first = placeLinear(bed, { ...spec, rows: data.input.rows }, data);
  if (spec.rows === data.input.rows) return first;
  const input = bed.reserve(first.input.dtype, spec.rows, spec.k);
  for (let row = 0; row < spec.rows; row += HOST_ROWS) {
    const bytesLeft = rowOffset(input, spec.rows) - rowOffset(input, row);
    bed.device.upload(input.buffer, rowOffset(input, row), data.input.bytes.subarray(0, bytesLeft));
  }
  return { ...first, input, output: bed.reserve(first.output.dtype, spec.rows, spec.n) };
}

function widenRow({ dtype, columns, bytes }: HostTensor, row: number): Float32Array {
  const length = columns * DTYPE_BYTES[dtype];
  const stored = dtype === "f8" ? "F8_E4M3" : dtype === "bf16" ? "BF16" : "F32";
  return widen(stored, new Uint8Array(bytes.subarray(row * length, (row + 1) * length)));
}

function weightRow({ band, groupScales }: LinearData, row: number): Float32Array {
  if (!groupScales) return widenRow(band, row);
  const scales = widenRow({ ...groupScales, dtype: "f8" }, row);
  return Float32Array.from({ length: 2 * band.columns }, (_, column) => {
    const code = band.bytes[row * band.columns + (column >> 1)] >> (4 * (column % 2));
    return (code & 8 ? -1 : 1) * FP4_MAGNITUDES[code & 7] * scales[Math.floor(column / FP4_GROUP_COLUMNS)];
  });
}

function dot(a: Float32Array, b: Float32Array): number {
  let sum = 0;
  for (let i = 0; i < a.length; i++) sum += a[i] * b[i];
  return sum;
}

/**
 * Holds whole rows of the output, the first and last among them, to the product in float64. Returns the largest error
 * as a share of its row's root mean square, which is 1 or more for a wrong or missing tile.
 */
export function largestError(bed: Testbed, { output, quantize }: LinearOp, data: LinearData): number {
  const weights = Array.from({ length: Math.min(output.columns, WEIGHT_PERIOD) }, (_, row) => weightRow(data, row));
  const scales = data.scales && widenRow(data.scales, 0);
  const inputScale = quantize?.granularity === "static" ? quantize.scale : 1;
  const drawn = Array.from({ length: CHECKED_ROWS - 2 }, (_, index) => hash(index) % output.rows);
  const bytes = new Uint8Array(output.columns * DTYPE_BYTES[output.dtype]);
  let largest = 0;
  for (const row of new Set([0, ...drawn, output.rows - 1])) {
    const input = widenRow(data.input, row % INPUT_PERIOD);
    const sums = weights.map((weight) => dot(input, weight) * inputScale);
    bed.device.download(output.buffer, rowOffset(output, row), bytes);
    const got = widenRow({ ...output, bytes }, 0);
    const wanted = got.map((_, column) => sums[column % WEIGHT_PERIOD] * (scales?.[column] ?? 1));
    const size = Math.sqrt(dot(wanted, wanted) / wanted.length);
    largest = got.reduce((worst, value, column) => Math.max(worst, Math.abs(value - wanted[column]) / size), largest);
  }
  return largest;
}
