/** Weights as FP32 on the host, for work at start-up that no op does. */

import { computedTensor } from "../checkpoint/computed-tensor.js";
import { lengthOf, type Range, span } from "../checkpoint/range.js";
import { readRectangleSync, readWholeRows, widen } from "../checkpoint/stored-tensor.js";
import { FP4_MAGNITUDES } from "./fp4.js";
import { transpose } from "./scales.js";
import { MASK_COLUMNS, notTwoOfFour } from "./sparse-fp8.js";
import { type LinearShape, type Scales, type StoredLinear, scaleGrid } from "./stored-linear.js";

const FP4_VALUES = Float32Array.from([...FP4_MAGNITUDES, ...FP4_MAGNITUDES.map((value) => -value)]);

function decodeFp4(codes: Uint8Array, groupScales: Float32Array): Float32Array {
  const values = new Float32Array(2 * codes.length);
  const groupBytes = codes.length / groupScales.length;
  for (let index = 0; index < codes.length; index++) {
    const scale = groupScales[Math.floor(index / groupBytes)];
    values[2 * index] = FP4_VALUES[codes[index] & 15] * scale;
    values[2 * index + 1] = FP4_VALUES[codes[index] >> 4] * scale;
  }
  return values;
}

function scatter(kept: Float32Array, mask: Uint8Array, name: string): Float32Array {
  const values = new Float32Array(MASK_COLUMNS * mask.length);
  for (let index = 0, next = 0; index < values.length; index++) {
    if ((mask[index >> 3] >> (index & 7)) & 1) values[index] = kept[next++];
    if (index % 4 === 3 && 2 * next !== index + 1) throw notTwoOfFour(name);
  }
  return values;
}

function readCodes({ weight, companion, compression, transposed, columns }: StoredLinear, rows: Range): Float32Array {
  if (transposed) return transpose(widen(weight.dtype, readRectangleSync(weight, span(0, columns), rows)), columns);
  const bytes = readWholeRows(weight, rows);
  if (!companion) return widen(weight.dtype, bytes);
  const guide = readWholeRows(companion.tensor, rows);
  if (compression === "sparseF8") return scatter(widen(weight.dtype, bytes), guide, weight.name);
  return decodeFp4(bytes, widen("F8_E4M3", guide));
}

function applyScales(codes: Float32Array, { tile, values }: Scales, shape: LinearShape, rows: Range): void {
  const across = scaleGrid(tile, shape).columns;
  for (let row = rows.start, index = 0; row < rows.end; row++) {
    const first = Math.floor(row / tile.rows) * across;
    for (let cell = 0, column = 0; cell < across; cell++) {
      const end = Math.min(column + tile.columns, shape.columns);
      for (; column < end; column++) codes[index++] *= values[first + cell];
    }
  }
}

/** Some rows of the matrix that a module stands for, in any format and whichever way round it is stored. */
export function readWeights(source: StoredLinear, rows: Range): Float32Array {
  if (lengthOf(rows) === 0) return new Float32Array();
  const values = readCodes(source, rows);
  if (source.scales) applyScales(values, source.scales, source, rows);
  return values;
}

/** The same module in F32, decoded as it is read. */
export function dequantized(source: StoredLinear): StoredLinear {
  const { rows, columns, bias } = source;
  const weight = computedTensor(source.weight.name, "F32", [rows, columns], (range) => readWeights(source, range));
  return { rows, columns, weight, bias };
}
