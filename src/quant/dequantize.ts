/** Weights as FP32 on the host, for work at start-up that no op does. */

import { computedTensor } from "../checkpoint/computed-tensor.js";
import { lengthOf, type Range, span } from "../checkpoint/range.js";
import { readRectangleSync, readWholeRows, widen } from "../checkpoint/stored-tensor.js";
import { FP4_MAGNITUDES } from "./fp4.js";
import { finiteScales, transpose } from "./scales.js";
import { withoutBitmask } from "./sparse-fp8.js";
import { type LinearShape, type Scales, type StoredLinear, scaleGrid } from "./stored-linear.js";

const FP4_VALUES = Float32Array.from([...FP4_MAGNITUDES, ...FP4_MAGNITUDES.map((value) => -value)]);

function decodeFp4(codes: Uint8Array): Float32Array {
  const values = new Float32Array(2 * codes.length);
  for (let index = 0; index < codes.length; index++) {
    values[2 * index] = FP4_VALUES[codes[index] & 15];
    values[2 * index + 1] = FP4_VALUES[codes[index] >> 4];
  }
  return values;
}

/** With their groups' scales. */
function readCodes(source: StoredLinear, rows: Range): Float32Array {
  const { weight, companion, compression, transposed, columns } = source;
  if (transposed) return transpose(widen(weight.dtype, readRectangleSync(weight, span(0, columns), rows)), columns);
  if (companion && compression === "sparseF8") return readCodes(withoutBitmask(source), rows);
  const bytes = readWholeRows(weight, rows);
  const codes = compression === "fp4" ? decodeFp4(bytes) : widen(weight.dtype, bytes);
  if (!companion) return codes;
  const { tensor } = companion;
  const values = finiteScales(tensor.name, widen(tensor.dtype, readWholeRows(tensor, rows)));
  applyScales(codes, { tile: { rows: 1, columns: companion.span }, values }, source, span(0, lengthOf(rows)));
  return codes;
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
