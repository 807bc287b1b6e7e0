import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { UserError } from "../../src/errors.js";
import type { ModelPlan } from "../../src/model/api.js";
import { loadModel } from "../../src/model/load.js";
import { readModelSource } from "../../src/model/source.js";
import { type TestCheckpointOptions, writeTestCheckpoint } from "../support/checkpoints.js";
import { ListingDevice, TEST_CACHES, testPlan } from "../support/listing-device.js";
import { scratchFolders } from "../support/scratch-folders.js";
import { scalar, type TestTensor } from "../support/stored-tensors.js";

const newFolder = scratchFolders();
const SMALL = { hidden_size: 136, head_dim: 16, intermediate_size: 264, num_hidden_layers: 1 };
const ALONE = { rank: 0, size: 1 };
const UP = "model.layers.0.mlp.up_proj";
const ATTENTION = "model.layers.0.self_attn";

async function load(
  options: Partial<TestCheckpointOptions>,
  plan: Partial<ModelPlan> = {},
  device = new ListingDevice(),
) {
  const config = { ...SMALL, ...options.config };
  const written = await writeTestCheckpoint(newFolder(), { architecture: "llama", format: "bf16", ...options, config });
  return loadModel(
    device,
    testPlan({ folder: written.folder, config: written.config, dummy: false }, plan),
    ALONE,
    () => {},
  );
}

type Edit = (tensors: Map<string, TestTensor>) => void;
const remove =
  (name: string): Edit =>
  (tensors) =>
    tensors.delete(name);
const put =
  (name: string, tensor: TestTensor): Edit =>
  (tensors) =>
    tensors.set(name, tensor);
const change =
  (name: string, changes: Partial<TestTensor>): Edit =>
  (tensors) =>
    tensors.set(name, { ...(tensors.get(name) as TestTensor), ...changes });

describe("a faulty checkpoint stops the start before any matrix is read", () => {
  test.each<[Partial<TestCheckpointOptions>, string]>([
    [{ edit: remove(`${UP}.weight`) }, `lacks tensor ${UP}.weight`],
    [{ edit: remove(`${UP}.bias`) }, `lacks tensor ${UP}.bias`],
    [{ edit: remove("lm_head.weight") }, "lacks tensor lm_head.weight"],
    [
      { edit: change(`${UP}.weight`, { shape: [136, 264] }) },
      `${UP}.weight has shape [136, 264], but config.json calls for [264, 136]`,
    ],
    [{ edit: change("model.norm.weight", { dtype: "F8_E4M3" }) }, "model.norm.weight has type F8_E4M3"],
    [
      { edit: change(`${UP}.weight`, { dtype: "F8_E4M3" }) },
      `${UP}.weight is FP8, but config.json has no quantization_config`,
    ],
    [{ edit: put("model.layers.1.mlp.up_proj.weight", scalar(1)) }, "account for: model.layers.1.mlp.up_proj.weight"],
    [{ format: "tensor", edit: remove(`${UP}.weight_scale`) }, `lacks tensor ${UP}.weight_scale`],
    [
      { format: "tensor", edit: change(`${UP}.weight`, { dtype: "BF16" }) },
      `${UP}.weight is unquantised, but they run as one`,
    ],
    [{ format: "tensor", edit: put("lm_head.weight_scale", scalar(1)) }, "account for: lm_head.weight_scale"],
    [{ format: "tensor", edit: put(`${UP}.weight_scale`, scalar(NaN)) }, `${UP}.weight_scale holds NaN or infinity`],
    [{ format: "static", edit: remove(`${UP}.input_scale`) }, `lacks tensor ${UP}.input_scale`],
    [{ format: "static", edit: put(`${UP}.input_scale`, scalar(0)) }, `${UP}.input_scale is 0`],
    [{ format: "static", edit: put(`${UP}.input_scale`, scalar(Infinity)) }, `${UP}.input_scale is Infinity`],
    [
      { format: "channel", edit: put(`${UP}.weight_scale`, scalar(1)) },
      "has shape [], but config.json calls for [264, 1]",
    ],
    [
      { format: "block", edit: change(`${UP}.weight_scale_inv`, { shape: [2, 3] }) },
      "has shape [2, 3], but config.json calls for [3, 2]",
    ],
    [
      { format: "block", edit: change(`${UP}.weight_scale_inv`, { dtype: "F8_E4M3" }) },
      "weight_scale_inv has type F8_E4M3",
    ],
    [{ format: "block", fused: true, config: { intermediate_size: 124 } }, "gate_up_proj.weight has block scales"],
  ])("fault %#: $1", async (options, message) => {
    const device = new ListingDevice();
    const loading = load(options, {}, device);
    await expect(loading).rejects.toThrow(message);
    await expect(loading).rejects.toBeInstanceOf(UserError);
    expect(device.lastRun).toBe(-1);
  });
});

test("a model that does not fit its device says so", async () => {
  const source = await readModelSource({ name: "llama-3.1-70b", dummy: true });
  const loading = loadModel(new ListingDevice(undefined, 8 * 2 ** 30), testPlan(source), ALONE, () => {});
  await expect(loading).rejects.toThrow(/needs at least 8\.\d GiB on a device of 8\.0 GiB/);
});

describe("KV scales", () => {
  const withScales =
    (...names: string[]): Edit =>
    (tensors) => {
      for (const [index, name] of names.entries()) tensors.set(`${ATTENTION}.${name}`, scalar(4 + index));
    };

  async function loadScales(edit: Edit, kvCache: ModelPlan["kvCache"]) {
    const device = new ListingDevice();
    const model = await load({ edit }, { kvCache }, device);
    model.prepare(TEST_CACHES);
    const [{ ops }] = device.programs.values();
    return { notes: model.notes.join(), op: ops.find((op) => op.op === "attention") };
  }

  test.each([
    [["k_scale", "v_scale"]],
    [["kv_scale"]],
    [["attn.k_scale", "attn.v_scale"]],
    [["k_proj.k_scale", "v_proj.v_scale"]],
    [["k_proj.output_scale", "v_proj.output_scale"]],
  ])("named %j reach an FP8 cache, and no other", async (names) => {
    const fp8 = await loadScales(withScales(...names), "fp8");
    expect(fp8.op).toMatchObject({ keyScale: 4, valueScale: 3 + names.length, cache: { dtype: "f8" } });
    expect(fp8.notes).toContain(`the checkpoint's ${names.join(" and ")} in 1 of 1 layers`);
    expect((await loadScales(withScales(...names), "auto")).op).toMatchObject({ keyScale: 1, valueScale: 1 });
  });

  test("that are absent or half there are reported", async () => {
    expect((await loadScales(withScales(), "fp8")).notes).toContain("has no KV scales");
    await expect(loadScales(withScales("k_scale"), "fp8")).rejects.toThrow(`lacks tensor ${ATTENTION}.v_scale`);
  });
});

function pathsIn(value: unknown): string[][] {
  if (typeof value !== "object" || value === null) return [];
  return Object.entries(value).flatMap(([key, child]) => [[key], ...pathsIn(child).map((path) => [key, ...path])]);
}

test.each<TestCheckpointOptions>([
  { architecture: "llama", format: "channel", config: SMALL },
  {
    architecture: "granite",
    format: "block",
    config: { ...SMALL, rope_scaling: { type: "yarn", factor: 2, beta_fast: 8 } },
  },
  { architecture: "gpt_bigcode", format: "static", config: { n_embd: 64, n_layer: 1, n_positions: 128 } },
])("any damage to a value in a $architecture config loads, or gives a UserError", async (options) => {
  const { folder, config } = await writeTestCheckpoint(newFolder(), options);
  const values = fc.oneof(fc.jsonValue({ maxDepth: 2 }), fc.double(), fc.integer(), fc.nat(9), fc.constant(undefined));
  let refused = 0;
  const property = fc.asyncProperty(fc.constantFrom(...pathsIn(config)), values, async (path, value) => {
    const damaged = structuredClone(config);
    path.slice(0, -1).reduce((parent, key) => parent[key], damaged)[path[path.length - 1]] = value;
    const plan = testPlan({ folder, config: damaged, dummy: false });
    await loadModel(new ListingDevice(), plan, ALONE, () => {}).catch((error) => {
      expect(error).toBeInstanceOf(UserError);
      refused++;
    });
  });
  await fc.assert(property, { seed: 1, numRuns: 400 });
  expect(refused).toBeGreaterThan(100);
});
