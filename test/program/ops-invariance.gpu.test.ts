import { afterAll, describe, expect, test } from "vitest";
import type { LinearCase } from "../../src/bench/kernels/linear-case.js";
import { placeSample, sampleData, sampleStep } from "../../src/bench/kernels/sample-case.js";
import { loadAddon } from "../../src/program/addon.js";
import { RESULT_WORDS, ResultField } from "../../src/program/step-layout.js";
import { defineAttentionCases } from "./ops/attention.js";
import { type AttentionShape, attendByHeads, expectSameInAnyBatch, expectSameInAnyChunks } from "./ops/invariance.js";
import { attendToLatents, defineLatentCases } from "./ops/latent.js";
import { caseDefiner, describeCase, Target } from "./ops/targets.js";

// Deep and narrow, as are the linears that would otherwise split K for few rows.
const SHAPE = { rows: 1100, n: 512, k: 4096 };
const LINEARS: LinearCase[] = [
  { ...SHAPE, weights: "row", quantize: "token", norm: "rms", bias: true, output: "f32" },
  { ...SHAPE, weights: "row", quantize: "static", gated: true, activation: "silu", gain: 0.7 },
  { ...SHAPE, weights: "block", quantize: "token", output: "f32" },
  { ...SHAPE, weights: "block", norm: "rms", activation: "gelu", output: "f32" },
  { ...SHAPE, weights: "vector", quantize: "vector", output: "f32" },
  { ...SHAPE, weights: "sparse", quantize: "token", output: "f32" },
  { ...SHAPE, weights: "fp4", quantize: "token", output: "f32" },
  { ...SHAPE, weights: "fp4", output: "f32" },
  { ...SHAPE, weights: "bf16", norm: "layer", bias: true, activation: "geluTanh", output: "f32" },
];

const ATTENTIONS: [length: number, AttentionShape][] = [
  [8600, { heads: 4, groupSize: 4, headSize: 128, rope: 1, norms: true }],
  [1500, { heads: 6, groupSize: 3, headSize: 64, rope: 1.25, window: 300, f8Cache: true, blockSize: 4 }],
  [1500, { heads: 8, groupSize: 8, headSize: 256, rope: 1, rotated: 64, norms: true, gated: true }],
  [1500, { heads: 48, groupSize: 48, headSize: 32 }],
  [1500, { heads: 2, groupSize: 1, headSize: 96, rope: 1, norms: true, f8Cache: true }],
];
const CHUNKINGS = [[4096], [1, 5, 8, 1, 3, 233, 8, 40, 1, 2, 459, 9]];

describe.skipIf(loadAddon().probeCuda().cards.length === 0)("deterministic CUDA", () => {
  const targets = [undefined, "generic"].map(
    (kernels) => new Target(kernels ?? "best", { kind: "cuda", kernels, deterministic: true }),
  );
  const define = caseDefiner(targets);
  defineAttentionCases(define);
  defineLatentCases(define);

  describe.each(targets)("$name kernels give a row the same bits", (target) => {
    afterAll(() => target.close());

    test.for(LINEARS.map((spec) => [describeCase(spec), spec] as const))("in any batch: %s", ([, spec], { skip }) => {
      if (spec.quantize && !target.use((bed) => bed.device.traits().fp8Activations)) skip();
      expectSameInAnyBatch([target, target], spec, [1, 2, 5, 8, 9, 17, 40, 100, 200, 300]);
    });

    test.each(ATTENTIONS.map(([length, shape]) => [describeCase(shape), length, shape] as const))(
      "in any chunks: %s",
      (_, length, shape) => expectSameInAnyChunks([target, target], shape, length, CHUNKINGS, attendByHeads),
    );

    test.each([
      { heads: 5, rope: 1 },
      { heads: 80, f8Cache: true },
    ])("in any chunks of latent attention: %j", (shape) =>
      expectSameInAnyChunks([target, target], shape, 3200, CHUNKINGS, attendToLatents),
    );

    test("among any number of outputs", () => {
      const spec = { vocabulary: 50_257, outputs: 40, requests: [{ temperature: 0.9, topP: 0.9, topCount: 5 }] };
      const data = sampleData(spec);
      const [few, ...more] = [8, 20, 40].map((outputs) =>
        target.use((bed) => {
          const results = new Int32Array(outputs * RESULT_WORDS);
          const step = sampleStep({ ...data, sequences: data.sequences.slice(0, outputs) });
          bed.run([placeSample(bed, spec, data)], step, false, results);
          return Array.from({ length: 8 }, (_, row) =>
            results.slice(row * RESULT_WORDS).slice(0, ResultField.top + 10),
          );
        }),
      );
      expect(more).toEqual([few, few]);
    });
  });
});
