import { describe, expect } from "vitest";
import { hash, hostTensor, randomTensor } from "../../../src/bench/kernels/random.js";
import { randomNorm, type Testbed } from "../../../src/bench/kernels/testbed.js";
import { buildStep, type StepSequence } from "../../../src/program/build-step.js";
import { LONGEST_MATCH, type Op, type Tensor } from "../../../src/program/ops.js";
import { RESULT_WORDS, ResultField } from "../../../src/program/step-layout.js";
import { expectRows, readRows } from "./compare.js";
import { F32_SLACK, rowOf } from "./numbers.js";
import type { DefineCase } from "./targets.js";

const VOCABULARY = 16;
const drawsAll = (rows: number) => Array.from({ length: rows }, (_, row) => ({ row, draws: true, topCount: -1 }));
const historyOf = (bed: Testbed, rows: number[][]) =>
  bed.dense(hostTensor("i32", rows.length, Float32Array.from(rows.flat())));

/** A sample op that draws these tokens, one for each output. */
function drawing(bed: Testbed, history: Tensor, tokens: number[]): Op {
  const logits = tokens.flatMap((token) => Array.from({ length: VOCABULARY }, (_, other) => Number(other === token)));
  const host = hostTensor("f32", tokens.length, Float32Array.from(logits));
  return { op: "sample", logits: bed.tensor(host), vocabulary: VOCABULARY, history };
}

function run(bed: Testbed, ops: Op[], sequences: StepSequence[], capture: boolean) {
  const outputs = sequences.flatMap((sequence) => sequence.outputs ?? []);
  const results = new Int32Array(outputs.length * RESULT_WORDS);
  bed.run(ops, buildStep(sequences), capture, results);
  return (field: number) => outputs.map((_, index) => results[index * RESULT_WORDS + field]);
}

/** Each history holds 1, 2, 3, …, so these sequences accept 2 of 3 drafts, all 2, and none of 7. The last has none. */
const VERIFYING = [
  { slot: 2, position: 1, draws: [3, 4, 9, 6] },
  { slot: 0, position: 4, draws: [6, 7, 0] },
  { slot: 3, position: 0, draws: [5, 3, 4, 5, 6, 7, 8, 9] },
  { slot: 1, position: 3, draws: [11] },
].map((sequence) => {
  const rows = sequence.draws.length;
  return { ...sequence, rows, draftCount: rows - 1, outputs: drawsAll(rows) };
});
const LAST_DRAW_ROWS = [2, 6, 7, 15];
const counting = () => VERIFYING.map(() => Array.from({ length: 15 }, (_, index) => index + 1));

function verify(bed: Testbed, capture: boolean, following: (history: Tensor) => Op[] = () => []) {
  const history = historyOf(bed, counting());
  const draws = VERIFYING.flatMap((sequence) => sequence.draws);
  return { history, field: run(bed, [drawing(bed, history, draws), ...following(history)], VERIFYING, capture) };
}

/** Tries every earlier place. */
function lookUp(known: number[], count: number) {
  const lengthAt = (end: number) => {
    const differs = Array.from({ length: LONGEST_MATCH }, (_, back) => known[end - back] !== known.at(-1 - back));
    return [...differs, true].indexOf(true);
  };
  const lengths = known.slice(1).map((_, end) => Math.min(lengthAt(end), end + 1));
  const match = lengths.reduce((longest, length) => Math.max(longest, length), 0);
  const tokens = [...known];
  const end = match > 0 ? lengths.lastIndexOf(match) : known.length - 2;
  for (let at = 0; at < count; at++) tokens.push(tokens[end + 1 + at]);
  return { match, tokens };
}

export function defineDraftCases(define: DefineCase) {
  describe("drafts", () => {
    define(
      "the sample op judges them, and the next step goes back to the first that it rejected",
      {},
      (bed, capture) => {
        const { history, field } = verify(bed, capture);
        expect(field(ResultField.accepted).join("")).toBe("1100" + "110" + "01111110" + "0");
        const next = VERIFYING.map(({ slot, position, rows, draftCount }) => {
          return { slot, position: position + rows, pendingDrafts: draftCount, outputs: drawsAll(1) };
        });
        run(bed, [drawing(bed, history, [15, 15, 15, 15])], next, capture);
        const rows = readRows(bed, history);
        expect(VERIFYING.map(({ slot }) => rows[slot].indexOf(15))).toEqual([5, 8, 2, 5]);
      },
    );
  });

  describe("lookUpDrafts", () => {
    const noise = (length: number, seed: number) => Array.from({ length }, (_, at) => hash(seed, at) % 5);
    const cases: Record<string, number[][]> = {
      "short histories": [
        [1, 2],
        [3, 3],
        [1, 2, 3, 1, 2],
        [7, 1, 8, 7, 1, 9, 2, 1],
        [4, 5, 1, 5, 2, 4, 5],
        noise(59, 1),
      ],
      "long histories": [
        noise(20_000, 2),
        Array(9000).fill(3),
        [...noise(40, 3), ...Array(12_000).fill(9), ...noise(35, 3)],
      ],
    };
    for (const [name, histories] of Object.entries(cases)) {
      define(name, {}, (bed, capture) => {
        const length = Math.max(...histories.map((known) => known.length)) + 3;
        const padded = (tokens: number[]) => Array.from({ length }, (_, at) => tokens[at] ?? 14);
        const history = historyOf(
          bed,
          histories.map((known) => padded(known.slice(0, -1))),
        );
        const sequences = histories.map((known) => ({ position: known.length - 2, outputs: drawsAll(1) }));
        const sample = drawing(
          bed,
          history,
          histories.map((known) => known.at(-1) as number),
        );
        const field = run(bed, [sample, { op: "lookUpDrafts", history, count: 7 }], sequences, capture);
        const expected = histories.map((known) => lookUp(known, 7));
        expect(field(ResultField.match)).toEqual(expected.map(({ match }) => match));
        expectRows(bed, history, histories.length, (slot) => ({ values: padded(expected[slot].tokens) }));
      });
    }

    define("after the last draw of a step that verifies", {}, (bed, capture) => {
      const { history, field } = verify(bed, capture, (history) => [{ op: "lookUpDrafts", history, count: 2 }]);
      expect(field(ResultField.match)).toEqual(Array(16).fill(0));
      const untouched = readRows(bed, history)[0][9];
      const repeated = [{ slot: 0, position: 4, rows: 3, draftCount: 2, outputs: drawsAll(3) }];
      const ops: Op[] = [drawing(bed, history, [6, 2, 1]), { op: "lookUpDrafts", history, count: 2 }];
      expect(run(bed, ops, repeated, capture)(ResultField.match)).toEqual([0, 1, 0]);
      expect([...readRows(bed, history)[0].subarray(5, 10)]).toEqual([6, 2, 3, 4, untouched]);
    });
  });

  describe("copyRows", () => {
    for (const [dtype, columns] of [
      ["bf16", 72],
      ["bf16", 4104],
      ["f32", 36],
    ] as const) {
      define(`across, with a norm, ${dtype} columns=${columns}`, { cpu: dtype === "f32" }, (bed, capture) => {
        const [host, norm] = [randomTensor(dtype, 5, columns, 1), randomNorm("rms", columns, 2)];
        const output = bed.poisoned(dtype, 8, columns, 24);
        const op: Op = { op: "copyRows", route: "across", input: bed.tensor(host, 8, 8), norm: bed.norm(norm), output };
        bed.run([op], buildStep([{ rows: 2 }, { rows: 3 }]), capture);
        expectRows(bed, output, 5, (row) => {
          const input = Float64Array.from(rowOf(host, row));
          const size = Math.sqrt(input.reduce((sum, value) => sum + value ** 2, 0) / columns + norm.epsilon);
          const values = input.map((value, column) => (value / size) * rowOf(norm.weight, 0)[column]);
          return { values, tolerances: values.map((value) => F32_SLACK * Math.abs(value)) };
        });
      });
    }

    define("keeps each last draw's row for its slot, and recalls it", {}, (bed, capture) => {
      const host = randomTensor("bf16", 16, 72, 1);
      const [kept, output] = [bed.poisoned("bf16", 4, 72), bed.poisoned("bf16", 4, 72)];
      verify(bed, capture, () => [{ op: "copyRows", route: "keep", input: bed.tensor(host), output: kept }]);
      const sequences = VERIFYING.map(({ slot }) => ({ slot }));
      bed.run([{ op: "copyRows", route: "recall", input: kept, output }], buildStep(sequences), capture);
      expectRows(bed, output, 4, (row) => ({ values: rowOf(host, LAST_DRAW_ROWS[row]) }));
    });
  });

  describe("spreadLogits", () => {
    define("fills the gaps with -Infinity", {}, (bed, capture) => {
      const host = randomTensor("f32", 3, 100, 1);
      const places = Float32Array.from({ length: 700 }, (_, token) => (hash(2, token) % 150) - 20);
      const [sources, output] = [bed.dense(hostTensor("i32", 1, places)), bed.poisoned("f32", 4, 700, 4)];
      const step = buildStep([{ rows: 3, outputs: drawsAll(3) }]);
      bed.run([{ op: "spreadLogits", input: bed.tensor(host, 4), sources, output }], step, capture);
      const expected = [0, 1, 2].map((row) => [...places].map((place) => rowOf(host, row)[place] ?? -Infinity));
      expect(readRows(bed, output, 3).map((row) => [...row])).toEqual(expected);
    });
  });
}
