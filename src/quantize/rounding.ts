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

const float = new Float32Array(1);
const floatBits = new Int32Array(float.buffer);

/** Every tie between codes is a float whose last 19 bits are zero. Such floats, and the gaps between them, take turns. */
const TIE_BITS = 19;

/** For each tie and gap, the nearest of the ascending `magnitudes`, or the even one of two, under a bit for the sign. */
function nearestCodes(magnitudes: ArrayLike<number>, sign: number): Uint8Array {
  const half = 2 ** (32 - TIE_BITS);
  const codes = new Uint8Array(2 * half);
  for (let index = 0, code = 0; index < half; index++) {
    floatBits[0] = index << (TIE_BITS - 1);
    const tie = code + 1 < magnitudes.length ? (magnitudes[code] + magnitudes[code + 1]) / 2 : Number.NaN;
    if (float[0] > tie || (float[0] === tie && code % 2 === 1)) code++;
    codes[index] = code;
    codes[half + index] = sign | code;
  }
  return codes;
}

const FP8_MAGNITUDES = widen(
  "F8_E4M3",
  new Uint8Array(0x7f).map((_, code) => code),
);
const FP8_CODES = nearestCodes(FP8_MAGNITUDES, 0x80);
const FP4_CODES = nearestCodes(FP4_MAGNITUDES, 8);

/** Rounds to FP32 first. */
function codeOf(codes: Uint8Array, value: number): number {
  float[0] = value;
  const bits = floatBits[0];
  return codes[(bits >>> TIE_BITS) + ((bits + (2 ** TIE_BITS - 1)) >>> TIE_BITS)];
}

/** Without a branch, which short runs would mispredict. */
function larger(a: number, b: number): number {
  const difference = (a - b) | 0;
  return (a - (difference & (difference >> 31))) | 0;
}

/** Without their signs, floats are ordered as their bits are, with NaN above infinity. */
function largestOfBits(bits: Int32Array, start: number, end: number): number {
  let even = bits[end - 1] & 0x7fffffff;
  let odd = 0;
  for (let index = start + 1; index < end; index += 2) {
    even = larger(even, bits[index - 1] & 0x7fffffff);
    odd = larger(odd, bits[index] & 0x7fffffff);
  }
  floatBits[0] = larger(even, odd);
  return float[0];
}

function bitsOf(values: Float32Array): Int32Array {
  return new Int32Array(values.buffer, values.byteOffset, values.length);
}

/** NaN if any value is. */
export function largestMagnitude(values: Float32Array): number {
  return largestOfBits(bitsOf(values), 0, values.length);
}

export function fp8Scale(largest: number): number {
  return Math.fround(Math.max(largest / FP8_MAX, SMALLEST_SCALE));
}

/** What values are multiplied by so that the largest gets the largest code and group scale. */
export function fp4GlobalScale(largest: number): number {
  return Math.fround(FP4_MAX / fp8Scale(largest));
}

/**
 * The band must start on a tile's edge. `largest` is the whole tensor's, for a tile that spans it. A value that is not
 * finite gives a scale that is not.
 */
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
  const bits = bitsOf(values);
  if (largest === undefined) {
    eachRun((cell, start, end) => {
      maxima[cell] = Math.max(maxima[cell], largestOfBits(bits, start, end));
    });
  }
  const scales = maxima.map(fp8Scale);
  const codes = new Uint8Array(values.length);
  eachRun((cell, start, end) => encodeFp8(values, codes, start | 0, end | 0, scales[cell]));
  return { codes, scales };
}

function encodeFp8(values: Float32Array, codes: Uint8Array, start: number, end: number, scale: number): void {
  for (let index = start; index < end; index++) codes[index] = codeOf(FP8_CODES, values[index] / scale);
}

export function roundToNvfp4(values: Float32Array, globalScale: number): Rounded {
  const bits = bitsOf(values);
  const scales = new Uint8Array(values.length / FP4_GROUP_COLUMNS);
  const codes = new Uint8Array(values.length / 2);
  for (let group = 0; group < scales.length; group++) {
    const start = group * FP4_GROUP_COLUMNS;
    const end = start + FP4_GROUP_COLUMNS;
    const ideal = (largestOfBits(bits, start, end) / FP4_MAX) * globalScale;
    scales[group] = codeOf(FP8_CODES, ideal) || 1;
    const factor = globalScale / FP8_MAGNITUDES[scales[group]];
    for (let at = start; at < end; at += 2) {
      codes[at >> 1] = codeOf(FP4_CODES, values[at] * factor) | (codeOf(FP4_CODES, values[at + 1] * factor) << 4);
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
