import fc from "fast-check";
import { expect, test } from "vitest";
import type { LinearOp, Tensor } from "../../src/program/ops.js";
import { planArena } from "../../src/program/planner.js";
import { Recorder } from "../../src/program/recorder.js";
import { denseTensor } from "../../src/program/tensors.js";

const ARENA = 7;
const endOf = (tensor: Tensor) => tensor.offset + tensor.rows * tensor.stride * 4;

/** Each linear reads any earlier activation. */
function record(linears: [input: number, width: number][]) {
  const shape = { tokens: 5, outputs: 5, capture: false, quantize: false };
  const recorder = new Recorder(shape, "f32", denseTensor(1, "i32", 1, 1));
  const matrix = (rows: number, columns: number) => ({ buffer: 2, dtype: "f32" as const, rows, columns });
  const activations = [recorder.embed({ table: matrix(16, 64), firstToken: 0, gain: 1 })];
  for (const [index, width] of linears) {
    const input = activations[index];
    activations.push(recorder.linear({ input, weight: matrix(16 * width, input.columns) }));
  }
  const ops = recorder.finish() as LinearOp[];
  const plan = planArena(ops);
  plan.place(ARENA);
  return { ops, bytes: plan.bytes };
}

test("nothing overwrites an activation before its last reader has run", () => {
  const choices = fc.array(fc.tuple(fc.nat(), fc.integer({ min: 1, max: 20 })), { maxLength: 30 });
  const property = fc.property(choices, (picks) => {
    const linears = picks.map(([pick, width], index): [number, number] => [pick % (index + 1), width]);
    const { ops, bytes } = record(linears);
    linears.forEach(([writer], index) => {
      const { input, output } = ops[index + 1];
      expect(input).toEqual({ ...ops[writer].output, buffer: ARENA });
      expect(output.offset % 256).toBe(0);
      expect(endOf(output)).toBeLessThanOrEqual(bytes);
      const since = ops.slice(writer + 1, index + 2).map((op) => op.output);
      expect(since.filter((other) => other.offset < endOf(input) && input.offset < endOf(other))).toEqual([]);
    });
  });
  fc.assert(property, { seed: 1 });
});

test("a chain of any length needs room for two activations", () => {
  expect(record(Array.from({ length: 50 }, (_, index) => [index, 4])).bytes).toBe(2 * 5 * 64 * 4);
});
