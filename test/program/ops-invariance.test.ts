import { afterAll, describe, expect, test } from "vitest";
import {
  type AttentionCase,
  attentionData,
  attentionStep,
  placeAttention,
  reserveCache,
} from "../../src/bench/kernels/attention-case.js";
import { INPUT_PERIOD, type LinearCase, linearData, placeLinear } from "../../src/bench/kernels/linear-case.js";
import { decodeStep } from "../../src/bench/kernels/step.js";
import { expectRows, readRows } from "./ops/compare.js";
import { cpuTargets, describeCase, Target } from "./ops/targets.js";

const SHAPE = { rows: 401, n: 208, k: 840 };
const LINEARS: LinearCase[] = [
  { ...SHAPE, weights: "row", norm: "rms", output: "f32" },
  { ...SHAPE, weights: "block", gated: true, activation: "silu", output: "f32" },
  ...(["vector", "sparse", "fp4"] as const).map((weights): LinearCase => ({ ...SHAPE, weights, output: "f32" })),
  { ...SHAPE, weights: "bf16", norm: "layer", bias: true, output: "f32" },
  { ...SHAPE, weights: "f16", input: "f32", activation: "geluTanh" },
];

const LENGTH = 600;
const CHUNKINGS = [[1], [7], [255, 2, 50]];
const ATTENTIONS: Omit<AttentionCase, "contexts" | "steps">[] = [
  { heads: 6, groupSize: 3, headSize: 64, rope: 1 },
  { heads: 2, groupSize: 2, headSize: 32, rope: 1, window: 70, f8Cache: true },
  { heads: 7, groupSize: 7, headSize: 10, rope: 1, window: 300, blockSize: 4, activations: "f32" },
  { heads: 2, groupSize: 1, headSize: 32, rope: 1, norms: true, activations: "f32" },
];

/** Takes the sizes in turn until the sequence is whole. */
function chunked(sizes: number[]) {
  const steps = [];
  for (let left = LENGTH; left > 0; left -= steps[steps.length - 1][0]) {
    steps.push([Math.min(left, sizes[steps.length % sizes.length])]);
  }
  return steps;
}

/** The first sequence's outputs. */
function attend(target: Target, spec: AttentionCase) {
  return target.use((bed) => {
    const data = attentionData(spec);
    const cache = bed.write(reserveCache(bed, spec, data));
    return data.steps.flatMap((chunks) => {
      const op = placeAttention(bed, spec, data, cache, chunks);
      bed.run([op], attentionStep(op, data, chunks));
      return readRows(bed, op.output, chunks[0].rows);
    });
  });
}

describe.each(cpuTargets())("$name kernels give a row the same bits", (threaded) => {
  const single = new Target("one thread", { ...threaded.options, threads: 1 });
  afterAll(() => {
    threaded.close();
    single.close();
  });

  test.each(LINEARS.map((spec) => [describeCase(spec), spec] as const))("in any batch: %s", (_, spec) => {
    const data = linearData(spec);
    const alone = single.use((bed) => {
      const op = placeLinear(bed, spec, data);
      bed.run([op], decodeStep(INPUT_PERIOD));
      return readRows(bed, op.output, INPUT_PERIOD);
    });
    threaded.use((bed) => {
      const op = placeLinear(bed, spec, data);
      for (const rows of [1, 2, 3, 4, 5, 6, 7, 16, 192, 193, spec.rows]) {
        bed.write(op.output);
        bed.run([op], decodeStep(rows));
        expectRows(bed, op.output, rows, (row) => ({ values: alone[row % INPUT_PERIOD] }), { label: `${rows} rows` });
      }
    });
  });

  test.each(ATTENTIONS.map((shape) => [describeCase(shape), shape] as const))("in any chunks: %s", (_, shape) => {
    const bytesOf = (rows: Float32Array[]) => Buffer.concat(rows.map((row) => Buffer.from(row.slice().buffer)));
    const whole = attend(single, { ...shape, contexts: [0], steps: [[LENGTH]] });
    expect(whole.every((row) => row.every(Number.isFinite))).toBe(true);
    for (const sizes of CHUNKINGS) {
      const steps = chunked(sizes).map(([rows], index) => [rows, index % 3]);
      const pieces = attend(threaded, { ...shape, contexts: [0, 0], steps });
      expect(bytesOf(pieces).equals(bytesOf(whole)), `chunks of ${sizes}`).toBe(true);
    }
  });
});
