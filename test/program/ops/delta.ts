import { describe } from "vitest";
import { type DeltaCase, type DeltaRun, placeDelta, reserveDeltaSlots } from "../../../src/bench/kernels/delta-case.js";
import { buildStep } from "../../../src/program/build-step.js";
import { DELTA_HEAD_SIZES } from "../../../src/program/ops/delta.js";
import { expectRows, readRows } from "./compare.js";
import { deltaReference, type Sized } from "./delta-reference.js";
import { BF16_TYPICAL, DEVIATIONS } from "./numbers.js";
import { type DefineCase, describeCase, rememberLast } from "./targets.js";

const MOST_CAPTURED_ROWS = 8;
const FP32_SHARE = 2 ** -15;
/** The chunked form rounds about nine operands to bf16 on the way to each result. */
const CHUNKED_SHARE = 3 * BF16_TYPICAL * DEVIATIONS;

function range(first: number, last: number) {
  return Array.from({ length: last - first + 1 }, (_, index) => first + index);
}

function run(stream: number, position: number, rows: number, state: number, ...savedStates: number[]): DeltaRun {
  return { stream, position, rows, state, savedStates };
}

/** Each length starts from the state that five rows left in slot 0. */
function fromSharedState(lengths: number[]) {
  return lengths.map((rows) => run(0, 5, rows, 0, rows));
}

// biome-ignore format: a table
const SCHEDULES = {
  lengths1to130: [[run(0, 0, 5, -1, 0)], ...[range(1, 8), range(9, 85), range(86, 110), range(111, 130)].map(fromSharedState)],
  length4096: [[run(0, 0, 4096, -1, 0)], [run(0, 4096, 1, 0, 0)]],
  /** Decoding in place, and drafts that are kept in part. */
  drafts: [
    [run(0, 0, 1, -1, 0), run(1, 0, 2, -1, 1), run(2, 0, 8, -1, ...range(2, 9))],
    [run(0, 1, 1, 0, 0), run(1, 2, 4, 1, 10, 1, 11, 12), run(2, 3, 8, 4, ...range(2, 9))],
    [run(2, 11, 3, 9, 2, 3), run(0, 2, 1, 0, 13), run(1, 3, 1, 10, 10)],
    [run(0, 2, 2, 0, 0), run(2, 13, 1, 2, 2)],
  ],
  /** Updates that were deferred in place reach each kind of step that may follow. */
  decoding: [
    [run(0, 0, 3, -1, 0), run(1, 0, 1, -1, 1), run(2, 0, 2, -1, 2)],
    ...range(0, 5).map((step) => [run(0, 3 + step, 1, 0, 0), run(1, 1 + step, 1, 1, 1), run(2, 2 + step, 1, 2, 2)]),
    [run(0, 9, 1, 0, 3), run(1, 7, 3, 1, 4, 1)],
    [run(0, 9, 1, 0, 0), run(0, 10, 1, 3, 3), run(1, 10, 1, 1, 1)],
    [run(0, 10, 70, 0, 5), run(2, 8, 20, 2, 2), run(1, 11, 30, 1, 1, 4)],
    [run(0, 80, 1, 5, 5), run(2, 28, 1, 2, 2), run(1, 40, 1, 1, 1)],
    [run(0, 81, 2, 5, 5), run(2, 29, 2, 2, 2), run(1, 41, 2, 1, 1)],
  ],
  /** Long and short runs share steps, and long ones too save several states. */
  mixed: [
    [run(0, 0, 200, -1, 0), run(1, 0, 1, -1, 1), run(2, 0, 71, -1, ...range(2, 9)), run(1, 0, 19, -1, 10, 11)],
    [run(1, 1, 1, 1, 1), run(0, 200, 64, 0, 0), run(2, 66, 66, 4, 2, 4, 3), run(1, 18, 130, 10, 12, 10)],
    [run(0, 264, 2, 0, 0), run(2, 131, 1, 4, 4), run(1, 148, 40, 10, 10), run(1, 147, 1, 12, 12)],
  ],
  manyStreams: [0, 1].map((position) => range(0, 149).map((slot) => run(slot % 3, position, 1, position ? slot : -1, slot))),
};

type Case = [schedule: keyof typeof SCHEDULES, spec: DeltaCase];

const CASES: Case[] = [
  ...DELTA_HEAD_SIZES.flatMap((headSize) =>
    [false, true].flatMap((kda): Case[] => [
      ["lengths1to130", { keyHeads: 1, heads: 3, headSize, kda }],
      ["length4096", { keyHeads: 1, heads: 2, headSize, kda }],
      ["drafts", { keyHeads: 2, heads: 4, headSize, kda, deadRows: 3 }],
      ["decoding", { keyHeads: 2, heads: 4, headSize, kda }],
      ["mixed", { keyHeads: kda ? 4 : 2, heads: 4, headSize, kda, deadRows: 2 }],
    ]),
  ),
  ["manyStreams", { keyHeads: 2, heads: 4, headSize: 32, deadRows: 10 }],
  ["mixed", { keyHeads: 2, heads: 4, headSize: 32, activations: "f32" }],
  ["drafts", { keyHeads: 3, heads: 3, headSize: 16, kda: true, activations: "f32" }],
];

/** The length of its stream that each saved slot holds, and whether its last rows may be deferred. */
function savesOf({ stream, position, rows, state, savedStates }: DeltaRun) {
  const firstLength = position + rows - savedStates.length + 1;
  return savedStates.map((slot, index) => ({
    slot,
    stream,
    length: firstLength + index,
    lags: rows === 1 && slot === state,
  }));
}

const prepare = rememberLast(([schedule, spec]: Case) => {
  const saves = SCHEDULES[schedule].flat().flatMap(savesOf);
  const streams = range(0, Math.max(...saves.map(({ stream }) => stream))).map((stream) => {
    const lengths = saves.filter((save) => save.stream === stream).map(({ length }) => length);
    return deltaReference(spec, stream, new Set(lengths));
  });
  return { streams, slots: Math.max(...saves.map(({ slot }) => slot)) + 1 };
});

/** `recurrent` says that the targets never use the chunked form. */
export function defineDeltaCases(define: DefineCase, recurrent = false) {
  describe("delta", () => {
    for (const entry of CASES) {
      const [schedule, spec] = entry;
      const needs = {
        cpu: spec.activations === "f32",
        direct: schedule === "length4096",
        cuda: schedule.startsWith("length") && spec.headSize > 32,
      };
      define(`${schedule} ${describeCase(spec)}`, needs, (bed, capture) => {
        const { streams, slots: slotCount } = prepare(entry);
        const slots = reserveDeltaSlots(bed, spec, slotCount);
        for (const tensor of Object.values(slots)) bed.write(tensor);
        const held = new Map<number, Sized>();
        const { graphs } = bed.device.traits();
        let share = FP32_SHARE;
        const within = ({ values, sizes }: Sized) => ({ values, tolerances: sizes.map((size) => size * share) });
        for (const [index, runs] of SCHEDULES[schedule].entries()) {
          const short = runs.every(({ rows }) => rows <= MOST_CAPTURED_ROWS);
          if (!short && !recurrent && graphs) share = CHUNKED_SHARE;
          const op = placeDelta(bed, spec, slots, runs);
          bed.run([op], buildStep(runs), capture && short);
          const rows = runs.flatMap(({ stream, position, rows }) =>
            streams[stream].outputs.slice(position, position + rows),
          );
          expectRows(bed, op.output, rows.length, (row) => within(rows[row]), { label: `step ${index}` });
          for (const { slot, stream, length, lags } of runs.flatMap(savesOf)) {
            const { values, sizes } = streams[stream].states.get(length) as Sized;
            held.set(slot, { values, sizes: lags && graphs ? sizes.map(() => NaN) : sizes });
          }
          expectRows(bed, slots.states, held.size, (slot) => within(held.get(slot) as Sized), {
            label: `states after step ${index}`,
          });
        }
        for (const tensor of [slots.recentInputs, slots.deferred]) readRows(bed, tensor, 0);
      });
    }
  });
}
