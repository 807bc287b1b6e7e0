import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { Config } from "../../src/checkpoint/config.js";
import { openCheckpoint } from "../../src/checkpoint/folder.js";
import { UserError } from "../../src/errors.js";
import { loadModel } from "../../src/model/load.js";
import { readModelSource } from "../../src/model/source.js";
import { summarizeModel } from "../../src/model/summary.js";
import { loadAddon } from "../../src/program/addon.js";
import { readWeights } from "../../src/quant/dequantize.js";
import { ModuleReader } from "../../src/quant/reader.js";
import { recognizeFormat } from "../../src/quant/recognize.js";
import { TEST_FORMATS, type TestFormat } from "../support/checkpoint-formats.js";
import {
  randomTokens,
  TEST_ARCHITECTURES,
  type TestCheckpoint,
  type TestCheckpointOptions,
  writeTestCheckpoint,
} from "../support/checkpoints.js";
import { ListingDevice, TEST_CACHES, testPlan } from "../support/listing-device.js";
import { modelRanks } from "../support/model-ranks.js";
import { largestError, medianError, referenceLogprobs } from "../support/reference-model.js";
import { scratchFolders } from "../support/scratch-folders.js";
import { scalar, type TestTensor } from "../support/stored-tensors.js";

const newFolder = scratchFolders();
const score = modelRanks(4);
const TOKENS = [258, ...randomTokens(12, 1)];
const UP = "model.layers.0.mlp.up_proj";

/** Three ranks start inside a vector and inside an FP4 group, in attention and in the MLP. No side is a whole tile. */
const UNEVEN = { hidden_size: 160, head_dim: 24, intermediate_size: 288, num_hidden_layers: 1 };
const NARROW_MLP = { ...UNEVEN, intermediate_size: 32 };

function write(format: TestFormat, options: Partial<TestCheckpointOptions> = {}) {
  const config = { ...UNEVEN, ...options.config };
  return writeTestCheckpoint(newFolder(), { architecture: "llama", format, ...options, config });
}

const sourceOf = ({ folder }: TestCheckpoint) => readModelSource({ folder, name: "", dummy: false });

/** Some rows of the module that `UP` names, as floats. */
async function readUp(written: TestCheckpoint, start: number, end: number) {
  const format = recognizeFormat(new Config((await sourceOf(written)).config));
  const checkpoint = await openCheckpoint(written.folder);
  const source = new ModuleReader(checkpoint, format).head(UP, { rows: 288, columns: 160 });
  const values = [...readWeights(source, { start, end })];
  checkpoint.close();
  const exact = [...(written.exact.get(`${UP}.weight`)?.values.subarray(start * 160, end * 160) ?? [])];
  return { values, exact };
}

async function expectToMatch(checkpoint: TestCheckpoint, sizes: number[]) {
  const source = await sourceOf(checkpoint);
  const expected = referenceLogprobs(checkpoint, TOKENS);
  for (const size of sizes) {
    const [logprobs] = await score(source, TOKENS, size);
    expect(largestError(logprobs, expected), `${size} ranks`).toBeLessThan(2e-4);
  }
}

async function load(checkpoint: TestCheckpoint) {
  const plan = testPlan(await sourceOf(checkpoint), { dtype: "bf16" });
  const device = new (loadAddon().Device)({ kind: "cpu", limits: plan.limits });
  return loadModel(device, plan, { rank: 0, size: 1 }, () => {}).finally(() => device.close());
}

/** What one weight takes in memory, beside scales for rows. */
const WEIGHT_BITS = {
  flatBlock: 8,
  ue8m0: 8,
  fbgemm: 8,
  modelOpt: 8,
  vector: 8.25,
  group: 8.25,
  sparse: 5,
  sparseStatic: 5,
  sparseDense: 5,
  nvfp4: 4.5,
  compressedNvfp4: 4.5,
  mxfp4: 4.5,
  group32: 9,
  group96: 9,
  block64: 9,
  sparseBlock: 8.25,
  sparseBlock64: 9,
  group16: 16,
  sparseBf16: 16,
} satisfies Partial<Record<TestFormat, number>>;

describe.each(Object.entries(WEIGHT_BITS) as [TestFormat, number][])("%s", (format, bits) => {
  test("matches float64 on 1 to 3 ranks", async () => expectToMatch(await write(format, { files: 2 }), [1, 2, 3]));

  test("matches with fused modules, cut finely over 4 ranks", async () => {
    await expectToMatch(await write(format, { fused: true, config: NARROW_MLP }), [4]);
  });

  test(`takes ${bits} bits a weight`, async () => {
    const config = { hidden_size: 512, head_dim: 128, num_attention_heads: 2, num_key_value_heads: 1, vocab_size: 16 };
    const { weightTraffic, notes } = await load(await write(format, { config: { ...config, intermediate_size: 128 } }));
    const [linears, head] = [512 * (512 + 256 + 3 * 128), 16 * 512 * 2];
    const taken = (8 * (weightTraffic.fixedBytes - head)) / linears;
    expect(taken).toBeGreaterThanOrEqual(bits);
    expect(taken).toBeLessThan(bits + 0.12);
    expect(notes.join().includes("no kernels")).toBe(bits === 16);
  });

  test("can be read as floats", async () => {
    const { values, exact } = await readUp(await write(format), 61, 140);
    expect(largestError(values, exact)).toBeLessThan(1e-7);
  });
});

test("ModelOpt's own file declares a format where config.json does not", async () => {
  for (const [format, quant_algo] of [
    ["modelOpt", "FP8"],
    ["nvfp4", "NVFP4"],
  ] as const) {
    const checkpoint = await write(format, { config: { quantization_config: undefined } });
    const declared = { producer: { name: "modelopt" }, quantization: { quant_algo, exclude_modules: ["lm_head"] } };
    await writeFile(join(checkpoint.folder, "hf_quant_config.json"), `\ufeff${JSON.stringify(declared)}\r\n`);
    await expectToMatch(checkpoint, [2]);
  }
});

test("one checkpoint may mix FP8 and FP4", async () => {
  const groupOf = (format: "channel" | "mxfp4" | "compressedNvfp4") =>
    new Map(Object.entries(TEST_FORMATS[format].quantizationConfig?.config_groups ?? {})).get("group_0");
  const config_groups = { a: groupOf("compressedNvfp4"), b: groupOf("channel"), c: groupOf("mxfp4") };
  const quantization_config = { quant_method: "compressed-tensors", format: "mixed-precision", config_groups };
  const formatOf = (module: string) =>
    /down/.test(module) ? "mxfp4" : /mlp/.test(module) ? "compressedNvfp4" : undefined;
  await expectToMatch(await write("channel", { formatOf, config: { quantization_config } }), [1, 2]);
});

test("MXFP4 is exact for groups 2^17 times smaller than their row's largest", async () => {
  const adjust = (name: string, values: Float32Array) => {
    if (name === `${UP}.weight`)
      values.set(values.map((_, i) => (i % 160 < 32 ? 1 : 2 ** -(Math.floor(i / 160) % 18))));
  };
  const { values, exact } = await readUp(await write("mxfp4", { adjust }), 0, 18);
  expect(values).toEqual(exact);
});

test("dense modules that sparsity_config ignores run beside sparse ones", async () => {
  const sparsity_config = { format: "dense", sparsity_structure: "2:4", ignore: ["re:.*k_proj", UP] };
  const quantization_config = { ...TEST_FORMATS.channel.quantizationConfig, sparsity_config };
  const formatOf = (module: string) => (/k_proj|up_proj/.test(module) ? "channel" : undefined);
  await expectToMatch(await write("sparseDense", { formatOf, config: { quantization_config } }), [1, 2]);
});

test.each<[TestFormat, boolean, object]>([
  ["fbgemm", false, { granularity: "token", limit: 1200 }],
  ["block", false, { granularity: "token" }],
  ["block", true, { granularity: "vector" }],
  ["group", true, { granularity: "vector" }],
  ["nvfp4", true, { granularity: "token" }],
  ["sparseStatic", true, { granularity: "static", scale: Math.fround(64 / 448) }],
])("%s, with vector inputs %s, quantises a large step's inputs by %j", async (format, vectorInputs, quantize) => {
  const device = new ListingDevice();
  const plan = testPlan(await sourceOf(await write(format)), { vectorInputs });
  (await loadModel(device, plan, { rank: 0, size: 1 }, () => {})).prepare(TEST_CACHES);
  const { ops } = [...device.programs.values()].at(-1) ?? { ops: [] };
  expect(ops.flatMap((op) => (op.op === "linear" && op.scales ? [op.quantize] : []))).toEqual(Array(4).fill(quantize));
});

test("vector FP8 is recognised with no config, and block FP8 that has lost its config is not", async () => {
  expect(summarizeModel(await sourceOf(await write("vector"))).format).toContain("FP8 in vectors of 128");
  const lost = await write("block", { config: { quantization_config: undefined } });
  await expect(load(lost)).rejects.toThrow("config.json has no quantization_config");
});

describe("a faulty checkpoint is refused by name", () => {
  const change = (name: string, changed: (tensor: TestTensor) => unknown) => ({
    edit: (tensors: Map<string, TestTensor>) => changed(tensors.get(`${UP}.${name}`) as TestTensor),
  });
  const remove = (name: string) => ({ edit: (tensors: Map<string, TestTensor>) => tensors.delete(`${UP}.${name}`) });
  const notSparse = "is declared 2:4 sparse, but does not keep two of every four";
  test.each<[TestFormat, string, Partial<TestCheckpointOptions>]>([
    ["sparseDense", `${UP}.weight ${notSparse}`, change("weight", ({ values }) => values.fill(1, 4000, 4003))],
    ["sparse", `${UP}.compressed ${notSparse}`, change("bitmask", ({ values }) => values.fill(0x37, 99, 100))],
    ["sparseBf16", `${UP}.compressed ${notSparse}`, change("bitmask", ({ values }) => values.fill(0x31, 99, 100))],
    ["sparse", `lacks tensor ${UP}.bitmask`, remove("bitmask")],
    ["sparse", `${UP}.shape says [160, 288]`, change("shape", ({ values }) => values.reverse())],
    ["nvfp4", `lacks tensor ${UP}.weight_scale_2`, remove("weight_scale_2")],
    ["nvfp4", `${UP}.weight_scale has shape [10, 288]`, change("weight_scale", ({ shape }) => shape.reverse())],
    ["compressedNvfp4", `lacks tensor ${UP}.weight_global_scale`, remove("weight_global_scale")],
    [
      "compressedNvfp4",
      `${UP}.weight_global_scale is 0`,
      change("weight_global_scale", ({ values }) => values.fill(0)),
    ],
    ["nvfp4", `${UP}.weight_scale holds NaN`, change("weight_scale", ({ values }) => values.fill(-1, 7, 8))],
    ["block64", `${UP}.weight_scale holds NaN`, change("weight_scale", ({ values }) => values.fill(Infinity, 7, 8))],
    ["mxfp4", `${UP}.weight_scale holds NaN`, change("weight_scale", ({ values }) => values.fill(255, 7, 8))],
    [
      "vector",
      `${UP}.weight_scale_inv has shape [1]`,
      change("weight_scale_inv", (t) => Object.assign(t, scalar(1), { shape: [1] })),
    ],
    [
      "nvfp4",
      `${UP}.weight is unquantised, but they run as one`,
      { formatOf: (module) => (module === UP ? "bf16" : undefined) },
    ],
  ])("%s: %s", async (format, message, options) => {
    const loading = load(await write(format, options));
    await expect(loading).rejects.toThrow(message);
    await expect(loading).rejects.toBeInstanceOf(UserError);
  });
});

test("vLLM's names for a format need a checkpoint that is quantised", async () => {
  const read = async (format: TestFormat) =>
    readModelSource({ folder: (await write(format)).folder, name: "", dummy: false, method: "modelopt_fp4" });
  await expect(read("nvfp4")).resolves.toBeDefined();
  await expect(read("bf16")).rejects.toThrow("--quantization modelopt_fp4 needs a quantised checkpoint");
});

test.each(["group", "block64", "sparse", "sparseDense", "nvfp4", "compressedNvfp4", "mxfp4"] as const)(
  "dummy weights in %s stay sane through 20 layers, and agree across rank counts",
  async (format) => {
    const shape = {
      model_type: "llama",
      vocab_size: 259,
      ...TEST_ARCHITECTURES.llama,
      ...UNEVEN,
      num_hidden_layers: 20,
    };
    const source = { config: { ...shape, quantization_config: TEST_FORMATS[format].quantizationConfig }, dummy: true };
    const [[alone], [split]] = [await score(source, TOKENS, 1), await score(source, TOKENS, 3)];
    // Logits of unit deviation put logprobs about 1 either side of -log(259) - 0.5.
    expect(medianError(alone, Array(alone.length).fill(-6))).toBeGreaterThan(0.2);
    expect(medianError(alone, Array(alone.length).fill(-6))).toBeLessThan(1.5);
    expect(largestError(split, alone)).toBeLessThan(1e-3);
  },
);
