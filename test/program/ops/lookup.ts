import { describe } from "vitest";
import { hash, hostTensor, randomTensor } from "../../../src/bench/kernels/random.js";
import { buildStep, type StepSequence } from "../../../src/program/build-step.js";
import type { DType } from "../../../src/program/ops.js";
import { expectRows } from "./compare.js";
import { F32_SLACK, rowOf } from "./numbers.js";
import { type DefineCase, describeCase } from "./targets.js";

interface EmbedCase {
  columns: number;
  table?: DType;
  output?: DType;
  firstToken?: number;
  gain?: number;
  positions?: boolean;
}

const TABLE_ROWS = 208;
const HISTORY_LENGTH = 320;
const SLOTS = 5;

const EMBED_CASES: EmbedCase[] = [
  { columns: 72 },
  { columns: 4096, gain: 12 },
  { columns: 328, positions: true, gain: 1.5 },
  { columns: 576, firstToken: 48 },
  { columns: 64, firstToken: 48, positions: true },
  { columns: 72, table: "f16", positions: true },
  { columns: 328, table: "f32", output: "f32", positions: true, gain: 1.5 },
  { columns: 8, output: "f32" },
];

const tokens = (count: number, seed: number) => Array.from({ length: count }, (_, index) => hash(seed, index) % 300);

/** New tokens may start before a sequence's rows (a prefix hit), end after them (a chunk), or be absent (a draw). */
const EMBED_STEPS: Required<Pick<StepSequence, "slot" | "position" | "rows" | "newTokens" | "newTokenPosition">>[][] = [
  [
    { slot: 3, position: 0, rows: 7, newTokens: tokens(300, 1), newTokenPosition: 0 },
    { slot: 0, position: 16, rows: 21, newTokens: tokens(37, 2), newTokenPosition: 0 },
    { slot: 4, position: 9, rows: 1, newTokens: [], newTokenPosition: 0 },
  ],
  [
    { slot: 0, position: 37, rows: 1, newTokens: [255], newTokenPosition: 37 },
    { slot: 3, position: 7, rows: 1, newTokens: [], newTokenPosition: 0 },
    { slot: 1, position: 304, rows: 1, newTokens: tokens(305, 3), newTokenPosition: 0 },
    { slot: 2, position: HISTORY_LENGTH - 1, rows: 1, newTokens: [48], newTokenPosition: HISTORY_LENGTH - 1 },
  ],
];

export function defineLookupCases(define: DefineCase) {
  describe("embed", () => {
    for (const spec of EMBED_CASES) {
      const { columns, table: dtype = "bf16", firstToken = 0, gain = 1 } = spec;
      define(describeCase(spec), { cpu: Boolean(spec.table ?? spec.output) }, (bed, capture) => {
        const table = randomTensor(dtype, TABLE_ROWS, columns, 1);
        const positions = spec.positions ? randomTensor(dtype, HISTORY_LENGTH, columns, 2) : undefined;
        const known = Array.from({ length: SLOTS }, (_, slot) => tokens(HISTORY_LENGTH, 10 + slot));
        const history = bed.dense(hostTensor("i32", SLOTS, Float32Array.from(known.flat())));
        const matrices = { table: bed.matrix(table), positions: positions && bed.matrix(positions) };
        for (const sequences of EMBED_STEPS) {
          const expected = sequences.flatMap(({ slot, position, rows, newTokens, newTokenPosition }) => {
            known[slot].splice(newTokenPosition, newTokens.length, ...newTokens);
            return known[slot].slice(position, position + rows).map((token, row) => {
              const inTable = token >= firstToken && token < firstToken + TABLE_ROWS;
              const embedding = new Float64Array(
                inTable ? rowOf(table, token - firstToken) : new Float32Array(columns),
              );
              const addend = positions && rowOf(positions, position + row);
              return {
                values: embedding.map((value, column) => gain * value + (addend?.[column] ?? 0)),
                tolerances: embedding.map((value) => F32_SLACK * gain * Math.abs(value)),
              };
            });
          });
          const output = bed.poisoned(spec.output ?? "bf16", expected.length + 3, columns, 8);
          const captured = capture && expected.length === sequences.length;
          bed.run([{ op: "embed", history, ...matrices, firstToken, gain, output }], buildStep(sequences), captured);
          expectRows(bed, output, expected.length, (row) => expected[row]);
          expectRows(bed, history, SLOTS, (slot) => ({ values: known[slot] }), { label: "history" });
        }
      });
    }
  });

  describe("recordTokens", () => {
    define("writes the new tokens and no others", {}, (bed, capture) => {
      const known = Array.from({ length: SLOTS }, (_, slot) => tokens(HISTORY_LENGTH, 10 + slot));
      const history = bed.dense(hostTensor("i32", SLOTS, Float32Array.from(known.flat())));
      for (const sequences of EMBED_STEPS) {
        for (const { slot, newTokens, newTokenPosition } of sequences) {
          known[slot].splice(newTokenPosition, newTokens.length, ...newTokens);
        }
        const captured = capture && sequences.every(({ rows }) => rows === 1);
        bed.run([{ op: "recordTokens", history }], buildStep(sequences), captured);
        expectRows(bed, history, SLOTS, (slot) => ({ values: known[slot] }));
      }
    });
  });

  describe("addBias", () => {
    for (const columns of [72, 6144]) {
      define(`columns=${columns}`, {}, (bed, capture) => {
        const [host, bias] = [randomTensor("bf16", 5, columns, 1), randomTensor("f32", 1, columns, 2)];
        const tensor = bed.tensor(host);
        bed.run([{ op: "addBias", tensor, bias: bed.tensor(bias) }], buildStep(Array(5).fill({})), capture);
        const sumsOf = (row: number) => Float64Array.from(rowOf(host, row), (value, at) => value + rowOf(bias, 0)[at]);
        expectRows(bed, tensor, 5, (row) => ({
          values: sumsOf(row),
          tolerances: sumsOf(row).map((sum) => F32_SLACK * Math.abs(sum)),
        }));
      });
    }
  });

  describe("selectOutputs", () => {
    for (const [dtype, columns] of [
      ["bf16", 72],
      ["bf16", 4096],
      ["f32", 36],
    ] as const) {
      define(`${dtype} columns=${columns}`, { cpu: dtype === "f32" }, (bed, capture) => {
        const picked = [0, 3, 4, 10];
        const outputAt = (row: number) => ({ row, draws: false, topCount: -1 });
        const sequences = capture
          ? Array.from({ length: 11 }, (_, row) => ({ outputs: picked.includes(row) ? [outputAt(0)] : [] }))
          : [{ rows: 5, outputs: [0, 3, 4].map(outputAt) }, { rows: 2 }, { rows: 4, outputs: [outputAt(3)] }];
        const host = randomTensor(dtype, 11, columns, 1);
        const output = bed.poisoned(dtype, 8, columns, 24);
        bed.run([{ op: "selectOutputs", input: bed.tensor(host, 16, 8), output }], buildStep(sequences), capture);
        expectRows(bed, output, picked.length, (row) => ({ values: rowOf(host, picked[row]) }));
      });
    }
  });
}
