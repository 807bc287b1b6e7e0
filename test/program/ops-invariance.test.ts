import { afterAll, describe, test } from "vitest";
import type { LinearCase } from "../../src/bench/kernels/linear-case.js";
import { type AttentionShape, attendByHeads, expectSameInAnyBatch, expectSameInAnyChunks } from "./ops/invariance.js";
import { attendToLatents, SMALL } from "./ops/latent.js";
import { cpuTargets, describeCase, Target } from "./ops/targets.js";

const SHAPE = { rows: 401, n: 208, k: 840 };
const LINEARS: LinearCase[] = [
  { ...SHAPE, weights: "row", norm: "rms", output: "f32" },
  { ...SHAPE, weights: "block", gated: true, activation: "silu", output: "f32" },
  ...(["vector", "sparse", "fp4", "grouped"] as const).map(
    (weights): LinearCase => ({ ...SHAPE, weights, output: "f32" }),
  ),
  { ...SHAPE, weights: "bf16", norm: "layer", bias: true, output: "f32" },
  { ...SHAPE, weights: "f16", input: "f32", activation: "geluTanh" },
];

const LENGTH = 600;
const CHUNKINGS = [[LENGTH], [1], [7], [255, 2, 50]];
const ATTENTIONS: AttentionShape[] = [
  { heads: 6, groupSize: 3, headSize: 64, rope: 1 },
  { heads: 2, groupSize: 2, headSize: 32, rope: 1, window: 70, f8Cache: true },
  { heads: 7, groupSize: 7, headSize: 10, rope: 1, window: 300, blockSize: 4, activations: "f32" },
  { heads: 2, groupSize: 1, headSize: 32, rope: 1, norms: true, activations: "f32" },
];

describe.each(cpuTargets())("$name kernels give a row the same bits", (threaded) => {
  const single = new Target("one thread", { ...threaded.options, threads: 1 });
  afterAll(() => {
    threaded.close();
    single.close();
  });

  test.each(LINEARS.map((spec) => [describeCase(spec), spec] as const))("in any batch: %s", (_, spec) => {
    expectSameInAnyBatch([single, threaded], spec, [1, 2, 3, 4, 5, 6, 7, 16, 192, 193]);
  });

  test.each(ATTENTIONS.map((shape) => [describeCase(shape), shape] as const))("in any chunks: %s", (_, shape) => {
    expectSameInAnyChunks([single, threaded], shape, LENGTH, CHUNKINGS, attendByHeads);
  });

  test("where threads share a long context", () => {
    const chunkings = [[1000], [1020, ...Array(8).fill(1), 1015, 9, 1, 1, 46]];
    const shape = { heads: 3, rope: 1, activations: "f32" } as const;
    for (const window of [undefined, 1030]) {
      const heads = { ...shape, groupSize: 3, headSize: 16, window };
      expectSameInAnyChunks([single, threaded], heads, 2100, chunkings, attendByHeads);
    }
    expectSameInAnyChunks([single, threaded], { ...shape, sizes: SMALL }, 2100, chunkings, attendToLatents);
  });

  test("in any chunks of latent attention", () => {
    const shape = { heads: 3, rope: 1, sizes: SMALL, activations: "f32" } as const;
    expectSameInAnyChunks([single, threaded], shape, LENGTH / 2, CHUNKINGS, attendToLatents);
  });
});
