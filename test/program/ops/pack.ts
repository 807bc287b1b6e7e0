import { describe } from "vitest";
import { hostTensor, randomRows } from "../../../src/bench/kernels/random.js";
import { decodeStep } from "../../../src/bench/kernels/step.js";
import { type Testbed, wholePack } from "../../../src/bench/kernels/testbed.js";
import type { DType, Matrix, PackOp } from "../../../src/program/ops.js";
import { expectRows } from "./compare.js";
import { largestMagnitude, rounded, rowOf } from "./numbers.js";
import { type DefineCase, describeCase } from "./targets.js";

type Piece = Pick<PackOp, "sourceColumn" | "columnCount" | "row" | "groupSpacing" | "column"> & {
  rows: number;
  columns: number;
};

const [ROWS, COLUMNS] = [208, 328];
const WHOLE = {
  rows: ROWS,
  columns: COLUMNS,
  sourceColumn: 0,
  columnCount: COLUMNS,
  row: 0,
  groupSpacing: 8,
  column: 0,
};

const LAYOUTS: Record<string, Piece[]> = {
  whole: [WHOLE],
  stacked: [
    { ...WHOLE, rows: 131, row: 72 },
    { ...WHOLE, rows: 40, row: 8 },
  ],
  interleaved: [0, 8].map((row) => ({ ...WHOLE, rows: 100, row, groupSpacing: 16 })),
  "column range": [{ ...WHOLE, columns: 704, sourceColumn: 352, columnCount: 200, column: 96 }],
  "odd columns": [{ ...WHOLE, rows: 51, columns: 333, sourceColumn: 7, columnCount: 301, row: 16, column: 3 }],
};

const CONVERSIONS: [source: DType, matrix: DType][] = [
  ["bf16", "bf16"],
  ["f32", "bf16"],
  ["f16", "bf16"],
  ["f8", "f8"],
  ["bf16", "f8"],
  ["f16", "f8"],
  ["f32", "f8"],
  ["f32", "f16"],
  ["f16", "f16"],
  ["f16", "f32"],
  ["bf16", "f32"],
  ["f32", "f32"],
];

/** Some rows are all zero, and some small enough to be subnormal in f16. */
const SPREADS = [1, 20, 0, 3e-5, 0.1].map((deviation) => ({ mean: 0, deviation }));

/** Multiplying the identity by a matrix shows its elements, whatever their layout. Row r of the result is column r. */
function expectMatrix(bed: Testbed, matrix: Matrix, expected: Float32Array[]) {
  const identity = new Float32Array(COLUMNS * COLUMNS).map((_, index) => Number(index % (COLUMNS + 1) === 0));
  const input = bed.tensor(hostTensor("bf16", COLUMNS, identity));
  const ones = hostTensor("f32", 1, new Float32Array(ROWS).fill(1));
  const scales = matrix.dtype === "f8" ? ({ granularity: "row", values: bed.dense(ones) } as const) : undefined;
  const output = bed.poisoned("f32", COLUMNS, ROWS);
  const plain = { extent: "tokens", gated: false, gain: 1 } as const;
  bed.run([{ op: "linear", input, weight: matrix, scales, output, ...plain }], decodeStep(COLUMNS));
  const columnAt = (column: number) => ({ values: expected.map((row) => row[column]) });
  expectRows(bed, output, COLUMNS, columnAt, { label: "the transposed matrix" });
}

function checkPack(bed: Testbed, from: DType, to: DType, pieces: Piece[], transposed: boolean) {
  const matrix = bed.emptyMatrix(to, ROWS, COLUMNS);
  const expected = Array.from({ length: ROWS }, () => new Float32Array(COLUMNS));
  const expectedScales = new Float32Array(ROWS).fill(-1);
  const scales = to === "f8" && from !== "f8" ? bed.dense(hostTensor("f32", 1, expectedScales)) : undefined;
  const ops = pieces.map(({ rows, columns, ...piece }, index): PackOp => {
    const host = randomRows(from, rows, columns, (row) => 1000 * index + row, SPREADS);
    const stored = new Float32Array(rows * columns);
    for (let row = 0; row < rows; row++) {
      const values = rowOf(host, row);
      for (let column = 0; column < columns; column++) stored[column * rows + row] = values[column];
      const target = piece.row + Math.floor(row / 8) * piece.groupSpacing + (row % 8);
      const scale = scales ? Math.fround(Math.max(largestMagnitude(values) / 448, 1e-12)) : 1;
      expectedScales[target] = scale;
      const kept = values.subarray(piece.sourceColumn, piece.sourceColumn + piece.columnCount);
      expected[target].set(
        rounded(
          to,
          kept.map((value) => value / scale),
        ),
        piece.column,
      );
    }
    const source = bed.dense(transposed ? hostTensor(from, columns, stored) : host);
    return { ...wholePack(source, matrix), ...piece, transposed, scales };
  });
  bed.run(ops);
  if (scales) expectRows(bed, scales, 1, () => ({ values: expectedScales }), { label: "scales" });
  expectMatrix(bed, matrix, expected);
}

export function definePackCases(define: DefineCase) {
  describe("pack", () => {
    for (const [c, [from, to]] of CONVERSIONS.entries()) {
      for (const [l, [layout, pieces]] of Object.entries(LAYOUTS).entries()) {
        const transposed = (c + l) % 3 === 2;
        const needs = { cpu: to === "f16" || to === "f32", direct: true };
        define(`${layout}: ${describeCase({ from, to, transposed })}`, needs, (bed) =>
          checkPack(bed, from, to, pieces, transposed),
        );
      }
    }
  });
}
