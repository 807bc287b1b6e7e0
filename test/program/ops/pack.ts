import { describe, expect } from "vitest";
import { type HostTensor, hash, hostTensor, randomRows } from "../../../src/bench/kernels/random.js";
import { type Testbed, wholePack } from "../../../src/bench/kernels/testbed.js";
import { decodeStep } from "../../../src/program/build-step.js";
import type { DType, Matrix, PackOp } from "../../../src/program/ops.js";
import { expectRows, readRows } from "./compare.js";
import { fp4RowOf, groupedRowOf, largestMagnitude, rounded, rowOf } from "./numbers.js";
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
  const scales = ["f8", ...Object.values(MATRIX_TYPES)].includes(matrix.dtype)
    ? ({ granularity: "row", values: bed.dense(ones) } as const)
    : undefined;
  const output = bed.poisoned("f32", COLUMNS, ROWS);
  const plain = { extent: "tokens", gated: false, gain: 1 } as const;
  bed.run([{ op: "linear", input, weight: matrix, scales, output, ...plain }], decodeStep(COLUMNS));
  const columnAt = (column: number) => ({ values: expected.map((row) => row[column]) });
  expectRows(bed, output, COLUMNS, columnAt, { label: "the transposed matrix" });
}

function targetRow(piece: Pick<Piece, "row" | "groupSpacing">, row: number) {
  return piece.row + Math.floor(row / 8) * piece.groupSpacing + (row % 8);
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
      const target = targetRow(piece, row);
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

function bytesOf(rows: number, columns: number, byteAt: (index: number) => number): HostTensor {
  return { dtype: "u8", rows, columns, bytes: new Uint8Array(rows * columns).map((_, index) => byteAt(index)) };
}

/** As `pack` takes it, and the values that a row of it stands for. */
interface CompressedSource {
  source: HostTensor;
  companion?: HostTensor;
  valuesAt(row: number): Float32Array;
}

const TWO_OF_FOUR = [0b0011, 0b0101, 0b0110, 0b1001, 0b1010, 0b1100];

function sparseSource(rows: number, columns: number, seed: number) {
  const kept = randomRows("f8", rows, columns / 2, (row) => 1000 * seed + row, SPREADS);
  const quadMask = (quad: number) => TWO_OF_FOUR[hash(quad, seed) % 6];
  const mask = bytesOf(rows, columns / 8, (index) => quadMask(2 * index) | (quadMask(2 * index + 1) << 4));
  let next = 0;
  // Pruning by a mask leaves zeros of both signs.
  const codeAt = (index: number) =>
    (mask.bytes[index >> 3] >> (index % 8)) & 1 ? kept.bytes[next++] : hash(index) & 0x80;
  const dense: HostTensor = { ...bytesOf(rows, columns, codeAt), dtype: "f8" };
  return { kept, mask, dense, valuesAt: (row: number) => rowOf(dense, row) };
}

const COMPRESSED_SOURCES = {
  fp4(rows, columns, seed) {
    const source = bytesOf(rows, columns / 2, (index) => hash(index, seed));
    const companion = bytesOf(rows, Math.ceil(columns / 16), (index) => hash(seed, index) % 127);
    return { source, companion, valuesAt: (row) => fp4RowOf(source, companion, row) };
  },
  grouped(rows, columns, seed) {
    const source = randomRows("f8", rows, columns, (row) => 1000 * seed + row, SPREADS);
    // Products with these are exact.
    const scales = new Float32Array(rows * Math.ceil(columns / 32)).map((_, index) => (hash(seed, index) % 4096) / 64);
    const companion = hostTensor("f32", rows, scales);
    return { source, companion, valuesAt: (row) => groupedRowOf(source, companion, row) };
  },
  dense(...size) {
    const { dense, valuesAt } = sparseSource(...size);
    return { source: dense, valuesAt };
  },
  bitmask(...size) {
    const { kept, mask, valuesAt } = sparseSource(...size);
    return { source: kept, companion: mask, valuesAt };
  },
} satisfies Record<string, (rows: number, columns: number, seed: number) => CompressedSource>;
type CompressedKind = keyof typeof COMPRESSED_SOURCES;
const MATRIX_TYPES = { fp4: "fp4", grouped: "groupedF8", dense: "sparseF8", bitmask: "sparseF8" } as const;

const COMPRESSED_LAYOUTS: Record<string, Piece[]> = {
  ...LAYOUTS,
  "odd columns": [{ ...WHOLE, rows: 51, columns: 352, sourceColumn: 40, columnCount: 304, row: 16, column: 8 }],
};

/** Returns the matrix, what it should hold, and whether `pack` reported a fault. */
function packCompressed(bed: Testbed, kind: CompressedKind, pieces: Piece[], spoil?: (made: CompressedSource) => void) {
  const matrix = bed.emptyMatrix(MATRIX_TYPES[kind], ROWS, COLUMNS);
  const expected = Array.from({ length: ROWS }, () => new Float32Array(COLUMNS));
  const faults = bed.dense(hostTensor("i32", 1, Float32Array.of(0)));
  const ops = pieces.map(({ rows, columns, ...piece }, index): PackOp => {
    const made: CompressedSource = COMPRESSED_SOURCES[kind](rows, columns, index);
    for (let row = 0; row < rows; row++) {
      const kept = made.valuesAt(row).subarray(piece.sourceColumn, piece.sourceColumn + piece.columnCount);
      expected[targetRow(piece, row)].set(kept, piece.column);
    }
    spoil?.(made);
    return {
      ...wholePack(bed.dense(made.source), matrix, made.companion && bed.dense(made.companion)),
      ...piece,
      faults,
    };
  });
  bed.run(ops);
  return { matrix, expected, faulted: readRows(bed, faults)[0][0] === 1 };
}

const SPOILERS: [name: string, kind: CompressedKind, spoil: (made: CompressedSource) => void][] = [
  ["three values in four columns", "dense", ({ source }) => source.bytes.set([1, 0, 2, 3], 4000)],
  ["three bits of four", "bitmask", ({ companion }) => companion?.bytes.set([0x73], 999)],
  ["one bit of four", "bitmask", ({ companion }) => companion?.bytes.set([0x32], 999)],
  ["a scale of NaN", "fp4", ({ companion }) => companion?.bytes.set([0x7f], 999)],
  ["a negative scale", "fp4", ({ companion }) => companion?.bytes.set([0xb8], 999)],
  ["an infinite scale", "grouped", ({ companion }) => companion?.bytes.set([0, 0, 0x80, 0x7f], 1000)],
];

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
    for (const kind of Object.keys(COMPRESSED_SOURCES) as CompressedKind[]) {
      for (const [layout, pieces] of Object.entries(COMPRESSED_LAYOUTS)) {
        define(`${layout}: ${MATRIX_TYPES[kind]} from ${kind}`, { direct: true }, (bed) => {
          const { matrix, expected, faulted } = packCompressed(bed, kind, pieces);
          expect(faulted).toBe(false);
          expectMatrix(bed, matrix, expected);
        });
      }
    }
    for (const [name, kind, spoil] of SPOILERS) {
      define(`${MATRIX_TYPES[kind]} reports ${name}`, { direct: true }, (bed) => {
        expect(packCompressed(bed, kind, [WHOLE], spoil).faulted).toBe(true);
      });
    }
  });
}
