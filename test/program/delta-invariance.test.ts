import { afterAll, describe, expect, test } from "vitest";
import { type DeltaCase, placeDelta, reserveDeltaSlots } from "../../src/bench/kernels/delta-case.js";
import { buildStep } from "../../src/program/build-step.js";
import { readRows } from "./ops/compare.js";
import { cpuTargets, describeCase, type Target } from "./ops/targets.js";

const LENGTH = 150;
const SPECS: DeltaCase[] = [
  { keyHeads: 1, heads: 2, headSize: 128 },
  { keyHeads: 4, heads: 4, headSize: 16, kda: true, activations: "f32" },
];

/** The outputs and then the last state. Another sequence shares each step. */
function runInChunks(target: Target, spec: DeltaCase, size: number) {
  return target.use((bed) => {
    const slots = reserveDeltaSlots(bed, spec, 2);
    for (const tensor of Object.values(slots)) bed.write(tensor);
    const results = [];
    for (let position = 0; position < LENGTH; position += size) {
      const rows = Math.min(size, LENGTH - position);
      const runs = [
        { stream: 0, position, rows, state: position > 0 ? 0 : -1, savedStates: [0] },
        { stream: 1, position: 0, rows: 1 + (position % 3), state: -1, savedStates: [1] },
      ];
      const op = placeDelta(bed, spec, slots, runs);
      bed.run([op], buildStep(runs));
      results.push(...readRows(bed, op.output, rows));
    }
    results.push(...readRows(bed, slots.states, 1));
    expect(results.every((row) => row.every(Number.isFinite))).toBe(true);
    return Buffer.concat(results.map((row) => Buffer.from(row.slice().buffer)));
  });
}

describe.each(cpuTargets())("$name kernels give the delta rule the same bits", (target) => {
  afterAll(() => target.close());

  test.each(SPECS.map((spec) => [describeCase(spec), spec] as const))("in any chunks: %s", (_, spec) => {
    const whole = runInChunks(target, spec, LENGTH);
    for (const size of [1, 7, 65]) expect(runInChunks(target, spec, size).equals(whole), `${size} rows`).toBe(true);
  });
});
