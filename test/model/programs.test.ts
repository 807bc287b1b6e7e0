import { describe, expect, test } from "vitest";
import type { ModelPlan } from "../../src/model/api.js";
import { loadModel } from "../../src/model/load.js";
import { readModelSource } from "../../src/model/source.js";
import { buildStep } from "../../src/program/build-step.js";
import { TEST_FORMATS, type TestFormat } from "../support/checkpoint-formats.js";
import { writeTestCheckpoint } from "../support/checkpoints.js";
import { GPU_TRAITS, ListingDevice, TEST_CACHES, testPlan } from "../support/listing-device.js";
import { scratchFolders } from "../support/scratch-folders.js";
import { scalar } from "../support/stored-tensors.js";

const newFolder = scratchFolders();
const limits = { tokens: 2048, sequences: 300, outputs: 300, words: 1 << 16 };

async function compile(
  format: TestFormat,
  changes: Partial<ModelPlan> = {},
  traits = GPU_TRAITS,
  group = { rank: 0, size: 1 },
) {
  const overrides = { num_hidden_layers: 2, quantization_config: TEST_FORMATS[format].quantizationConfig };
  const source = await readModelSource({ name: "llama-3.1-8b", dummy: true, overrides });
  const device = new ListingDevice(() => traits);
  const progress: number[] = [];
  const plan = testPlan(source, { dtype: "bf16", limits, ...changes });
  const model = await loadModel(device, plan, group, (fraction) => progress.push(fraction));
  const allocationsBefore = device.bufferBytes.length;
  const runner = model.prepare(TEST_CACHES);
  const programs = [...device.programs].flatMap(([id, { ops, capture }]) => {
    const linears = ops.filter((op) => op.op === "linear");
    return linears.length > 0 ? { id, ops, capture, linears, rows: linears[0].input.rows } : [];
  });
  return { device, model, runner, programs, progress, full: programs[programs.length - 1], allocationsBefore };
}

describe("buckets", () => {
  test("a step runs in the smallest program that serves it", async () => {
    const { device, runner, programs } = await compile("bf16");
    const captured = programs.filter((program) => program.capture).map((program) => program.rows);
    expect(captured).toEqual([1, 2, 3, 4, 5, 6, 7, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 300]);
    const choose = (...rowCounts: number[]) => {
      runner.run(buildStep(rowCounts.map((rows) => ({ rows }))));
      const program = programs.find(({ id }) => id === device.lastRun);
      return `${program?.capture ? "graph" : "direct"} ${program?.rows}`;
    };
    expect([choose(1), choose(1, 1, 1), choose(...Array(257).fill(1))]).toEqual(["graph 1", "graph 3", "graph 300"]);
    expect([choose(2), choose(5), choose(8, 1, 8)]).toEqual(["graph 2", "graph 5", "graph 24"]);
    expect([choose(9), choose(1, 15), choose(8, 9)]).toEqual(["direct 16", "direct 16", "direct 2048"]);
  });
  test.each([
    ["eager", { eager: true }, GPU_TRAITS, [16, 2048]],
    ["without graphs", {}, { ...GPU_TRAITS, graphs: false }, [2048]],
    ["with a small budget", { limits: { ...limits, tokens: 7 } }, GPU_TRAITS, [1, 2, 3, 4, 5, 6, 7, 7]],
    [
      "for one sequence and its drafts",
      { limits: { ...limits, sequences: 1 } },
      { ...GPU_TRAITS, wideActivationRows: 0 },
      [8, 2048],
    ],
  ])("%s", async (_, changes, traits, rows) => {
    expect((await compile("bf16", changes, traits)).programs.map((program) => program.rows)).toEqual(rows);
  });
});

describe("activation quantisation", () => {
  test.each([
    ["static", {}, "static"],
    ["tensor", {}, "token"],
    ["channel", {}, "token"],
    ["block", {}, "token"],
    ["bf16", { quantize: true }, "token"],
    ["block", { quantize: true }, "token"],
  ] as const)("%s with %j is %s in wide programs, and never in the head", async (format, changes, granularity) => {
    for (const { rows, linears } of (await compile(format, changes)).programs) {
      const expected = [...Array(8).fill(rows > 16 ? granularity : undefined), undefined];
      expect(linears.map((op) => op.quantize?.granularity)).toEqual(expected);
      expect(linears.map((op) => op.weight.dtype)).toEqual([...Array(8).fill("f8"), "bf16"]);
    }
  });

  test("is off on a device without FP8 arithmetic", async () => {
    const { full } = await compile("static", {}, { ...GPU_TRAITS, fp8Activations: false });
    expect(full.linears.filter((op) => op.quantize || op.output.dtype === "f8")).toEqual([]);
  });

  test("with a static scale moves into the op before, unless a norm is in the way", async () => {
    const { full } = await compile("static");
    const [attention] = full.ops.filter((op) => op.op === "attention");
    const [qkv, output, up, down] = full.linears;
    expect([qkv, output, up, down].map((op) => op.input.dtype)).toEqual(["bf16", "f8", "bf16", "f8"]);
    expect([attention.output, up.output]).toEqual([output.input, down.input]);
    expect(output.quantize).toEqual({ granularity: "static", scale: attention.outputScale });
    expect(down.quantize).toEqual({ granularity: "static", scale: up.outputScale });
    expect((await compile("channel")).full.linears.filter((op) => op.input.dtype === "f8")).toEqual([]);
  });

  test("of fused modules takes the largest static scale", async () => {
    const { folder, config } = await writeTestCheckpoint(newFolder(), {
      architecture: "mistral",
      format: "static",
      edit: (tensors) => tensors.set("model.layers.0.self_attn.k_proj.input_scale", scalar(0.5)),
    });
    const device = new ListingDevice();
    const plan = testPlan({ folder, config, dummy: false });
    (await loadModel(device, plan, { rank: 0, size: 1 }, () => {})).prepare(TEST_CACHES);
    expect([...device.programs.values()].findLast(({ ops }) => ops.length > 1)?.ops[1]).toMatchObject({
      quantize: { scale: 0.5 },
    });
  });
});

describe("memory", () => {
  test("is all taken before the cache and the history, which cost what was promised", async () => {
    const { device, model, allocationsBefore } = await compile("static");
    expect(model.blockBytes).toBe(2 * 16 * (2 * 8 * 128) * 2);
    expect(device.bufferBytes.slice(allocationsBefore)).toEqual([
      10 * model.blockBytes,
      (128 + 1) * model.positionBytes,
    ]);
  });

  test("for activations is one arena, which layers reuse", async () => {
    const { device, programs, full } = await compile("bf16");
    const arena = full.linears[0].input.buffer;
    expect(new Set(programs.flatMap(({ linears }) => linears.map((op) => op.output.buffer)))).toEqual(new Set([arena]));
    const logitBytes = 300 * 128256 * 4;
    const hiddenBytes = 2048 * 4096 * 2;
    expect(device.bufferBytes[arena]).toBeGreaterThan(logitBytes);
    expect(device.bufferBytes[arena]).toBeLessThan(logitBytes + 2 * hiddenBytes);
  });

  test("on the host holds one band at a time, and a rank reads only its slice", async () => {
    const { device, model, progress } = await compile("bf16", {}, GPU_TRAITS, { rank: 1, size: 2 });
    const tableBytes = (128256 / 2) * 4096 * 2;
    const layerBytes = ((6144 + 4096 + 3 * 14336) / 2) * 4096 * 2;
    expect(model.weightTraffic.fixedBytes).toBe(2 * layerBytes + tableBytes);
    const uploaded = device.uploadBytes.reduce((sum, bytes) => sum + bytes);
    expect(uploaded / (model.weightTraffic.fixedBytes + tableBytes)).toBeCloseTo(1, 3);
    expect(Math.max(...device.uploadBytes)).toBeLessThanOrEqual(16 * 2 ** 20);
    expect(progress).toEqual(progress.toSorted((a, b) => a - b));
    expect(progress.at(-1)).toBe(1);
  });
});

test("a tied head is the embedding's matrix", async () => {
  const source = await readModelSource({ name: "smollm2-135m", dummy: true });
  const device = new ListingDevice();
  (await loadModel(device, testPlan(source, { quantize: true }), { rank: 0, size: 1 }, () => {})).prepare(TEST_CACHES);
  const [{ ops }] = device.programs.values();
  expect(ops.at(-2)).toMatchObject({ op: "linear", weight: ops.find((op) => op.op === "embed")?.table });
});
