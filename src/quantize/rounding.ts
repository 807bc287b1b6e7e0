/** Rounds bands of weights: row-major FP32 values, `columns` wide. */

import { widen } from "../checkpoint/stored-tensor.js";
import { FP4_GROUP_COLUMNS } from "../program/ops.js";
import { FP4_MAGNITUDES } from "../quant/fp4.js";
import { FP8_MAX } from "../quant/fp8.js";
import { scaleGrid, type Tile } from "../quant/stored-linear.js";

export interface Rounded {
  codes: Uint8Array;
  scales: Float32Array | Uint8Array;
}

const FP4_MAX = 6;
const SMALLEST_SCALE = 1e-12;
const SMALLEST_FP8 = 2 ** -9;
const SMALLEST_NORMAL_FP8 = 2 ** -6;
/** Adding it rounds a double to a whole number, ties to even. */
const ROUNDER = 2 ** 52;

const float = new Float32Array(1);
const floatBits = new Int32Array(float.buffer);

/** Rounds to FP32 and then to the nearest E4M3, ties to even, stopping at ±448. */
function fp8Code(value: number): number {
  float[0] = value;
  const sign = (floatBits[0] >>> 24) & 0x80;
  const magnitude = Math.abs(float[0]);
  if (magnitude < SMALLEST_NORMAL_FP8) return sign | (magnitude / SMALLEST_FP8 + ROUNDER - ROUNDER);
  const bits = floatBits[0] & 0x7fffffff;
  // E4M3 has 20 bits fewer than FP32 after the point, and an exponent bias that is 120 lower.
  return sign | Math.min(((bits + 0x7ffff + ((bits >> 20) & 1)) >>> 20) - 120 * 8, 0x7e);
}

/**
 * Every tie between FP4 values is a whole number of quarters. Entry 2q is the code of exactly q quarters, and entry
 * 2q + 1 that of anything between q and the next.
 */
const FP4_CODES = new Uint8Array(8 * FP4_MAX + 1).map((_, eighths) => {
  const distances = FP4_MAGNITUDES.map((value, code) => Math.abs(8 * value - eighths) + (code % 2) / 4);
  return distances.indexOf(Math.min(...distances));
});

function fp4Code(value: number): number {
  const quarters = Math.min(Math.abs(value), FP4_MAX) * 4;
  return FP4_CODES[Math.floor(quarters) + Math.ceil(quarters)] | (Number(value < 0) << 3);
}

/** NaN if any value is. */
export function largestMagnitude(values: Float32Array, start = 0, end = values.length): number {
  // Without their signs, floats are ordered as their bits are.
  let largest = 0;
  for (let index = start; index < end; index++) {
    float[0] = values[index];
    largest = Math.max(largest, floatBits[0] & 0x7fffffff);
  }
  floatBits[0] = largest;
  return float[0];
}

export function fp8Scale(largest: number): number {
  return Math.fround(Math.max(largest / FP8_MAX, SMALLEST_SCALE));
}

/** What values are multiplied by so that the largest gets the largest code and group scale. */
export function fp4GlobalScale(largest: number): number {
  return Math.fround(FP4_MAX / fp8Scale(largest));
}

/** The band must start on a tile's edge. `largest` is the whole tensor's, for a tile that spans it. */
export function roundToFp8(values: Float32Array, columns: number, tile: Tile, largest?: number): Rounded {
  const rows = values.length / columns;
  const grid = scaleGrid(tile, { rows, columns });
  const width = Math.min(tile.columns, columns);
  const eachRun = (visit: (cell: number, start: number, end: number) => void): void => {
    for (let row = 0; row < rows; row++) {
      const first = Math.floor(row / tile.rows) * grid.columns;
      for (let run = 0; run < grid.columns; run++) {
        visit(first + run, row * columns + run * width, row * columns + Math.min((run + 1) * width, columns));
      }
    }
  };
  const maxima = new Float32Array(grid.rows * grid.columns).fill(largest ?? 0);
  eachRun((cell, start, end) => {
    maxima[cell] = Math.max(maxima[cell], largestMagnitude(values, start, end));
  });
  const scales = maxima.map(fp8Scale);
  const codes = new Uint8Array(values.length);
  eachRun((cell, start, end) => {
    const scale = scales[cell];
    for (let index = start; index < end; index++) codes[index] = fp8Code(values[index] / scale);
  });
  return { codes, scales };
}

export function roundToNvfp4(values: Float32Array, globalScale: number): Rounded {
  const scales = new Uint8Array(values.length / FP4_GROUP_COLUMNS).map((_, group) => {
    const largest = largestMagnitude(values, group * FP4_GROUP_COLUMNS, (group + 1) * FP4_GROUP_COLUMNS);
    return fp8Code(Math.max((largest / FP4_MAX) * globalScale, SMALLEST_FP8));
  });
  const steps = widen("F8_E4M3", scales);
  const codes = new Uint8Array(values.length / 2);
  for (let group = 0, byte = 0; group < steps.length; group++) {
    const factor = globalScale / steps[group];
    for (const end = byte + FP4_GROUP_COLUMNS / 2; byte < end; byte++) {
      codes[byte] = fp4Code(values[2 * byte] * factor) | (fp4Code(values[2 * byte + 1] * factor) << 4);
    }
  }
  return { codes, scales };
}

/** Zeroes the two of every four neighbours that matter least: by size, times their column's `importance` if given. */
export function pruneTwoOfFour(values: Float32Array, columns: number, importance?: Float32Array): void {
  const worth = (first: number, column: number): number =>
    Math.abs(values[first + column]) * (importance?.[column] ?? 1);
  for (let first = 0; first < values.length; first += columns) {
    for (let column = 0; column + 4 <= columns; column += 4) {
      const a = worth(first, column);
      const b = worth(first, column + 1);
      const c = worth(first, column + 2);
      const d = worth(first, column + 3);
      // A weight stays if it beats two others, and the earlier wins a tie.
      values[first + column] *= (Number(a >= b) + Number(a >= c) + Number(a >= d)) >> 1;
      values[first + column + 1] *= (Number(b > a) + Number(b >= c) + Number(b >= d)) >> 1;
      values[first + column + 2] *= (Number(c > a) + Number(c > b) + Number(c >= d)) >> 1;
      values[first + column + 3] *= (Number(d > a) + Number(d > b) + Number(d > c)) >> 1;
    }
  }
}
