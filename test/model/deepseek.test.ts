import { describe, expect, test } from "vitest";
import type { ModelPlan } from "../../src/model/api.js";
import { readModelSource } from "../../src/model/source.js";
import { summarizeModel } from "../../src/model/summary.js";
import { TEST_FORMATS } from "../support/checkpoint-formats.js";
import { randomTokens, type TestConfig } from "../support/checkpoints.js";
import { writeFixture } from "../support/fixtures.js";
import { F32_TOLERANCE, modelRanks } from "../support/model-ranks.js";
import { largestError, medianError } from "../support/reference-model.js";
import { scratchFolders } from "../support/scratch-folders.js";
import { scalar, type TestTensor } from "../support/stored-tensors.js";

type Tensors = Map<string, TestTensor>;
type Edit = (tensors: Tensors, config: TestConfig) => void;

const newFolder = scratchFolders();
const score = modelRanks(3);
const TOKEN_COUNT = 20;
const ATTENTION = "model.layers.0.self_attn";

async function run(edit: Edit, ranks = 1, plan?: Partial<ModelPlan>, family = "deepseek_v3") {
  const { folder, tokens, logprobs } = await writeFixture(newFolder(), family, "bf16", edit);
  const source = await readModelSource({ folder, name: family, dummy: false });
  const [got] = await score(source, tokens.slice(0, TOKEN_COUNT), ranks, plan);
  return { got, expected: logprobs.slice(0, TOKEN_COUNT - 1) };
}

/** Stores one module in a format, or with `exactly`, what that stands for in F32. */
function quantize(module: string, name: keyof typeof TEST_FORMATS, exactly = false): Edit {
  return (tensors, config) => {
    const prefix = `${ATTENTION}.${module}`;
    const weight = tensors.get(`${prefix}.weight`) as TestTensor;
    const { stored, exact } = TEST_FORMATS[name].encode(weight, false);
    tensors.delete(`${prefix}.weight`);
    const parts = exactly ? { weight: { ...weight, dtype: "F32" as const, values: new Float32Array(exact) } } : stored;
    for (const [suffix, part] of Object.entries(parts)) tensors.set(`${prefix}.${suffix}`, part);
    if (!exactly) config.quantization_config = TEST_FORMATS[name].quantizationConfig;
  };
}

test.each(["static", "channel", "vector", "sparse", "nvfp4", "mxfp4"] as const)(
  "kv_b_proj in %s gives what its exact values give",
  async (format) => {
    const exact = await run(quantize("kv_b_proj", format, true));
    expect(largestError((await run(quantize("kv_b_proj", format), 3)).got, exact.got)).toBeLessThan(F32_TOLERANCE);
  },
);

describe("transformers' logprobs hold", () => {
  const asReleased: Edit = (tensors, config) => {
    const { rope_type: type, rope_theta, ...scaling } = config.rope_parameters;
    Object.assign(config, { rope_parameters: null, rope_theta, rope_scaling: { type, ...scaling } });
    Object.assign(config, { model_type: "kimi_k2", scoring_func: "sigmoid", num_nextn_predict_layers: 1 });
    tensors.set("model.layers.2.enorm.weight", scalar(1));
  };

  test.each([
    ["with the releases' config keys and a layer for drafts", "deepseek_v3", asReleased],
    ["with q_a_proj in FP8 beside a 16-bit latent projection", "deepseek_v3", quantize("q_a_proj", "block")],
    ["with q_proj in FP8 beside a 16-bit latent projection", "deepseek_v2", quantize("q_proj", "block")],
  ])("%s", async (_, family, edit) => {
    const { got, expected } = await run(edit, 2, {}, family);
    expect(largestError(got, expected)).toBeLessThan(F32_TOLERANCE);
  });
});

test("an FP8 cache divides the latent by the checkpoint's key scale", async () => {
  const errorWith = async (scale: number) => {
    const edit: Edit = (tensors) => {
      tensors.set(`${ATTENTION}.k_scale`, scalar(scale)).set(`${ATTENTION}.v_scale`, scalar(1e-4));
    };
    const { got, expected } = await run(edit, 1, { kvCache: "fp8" });
    return medianError(got, expected);
  };
  expect(await errorWith(0.05)).toBeLessThan(0.1);
  // This one clips nearly every value.
  expect(await errorWith(1e-4)).toBeGreaterThan(0.2);
});

test("heads that start inside scale blocks give the same on any number of ranks", async () => {
  const overrides = {
    ...{ num_hidden_layers: 2, hidden_size: 64, intermediate_size: 64, vocab_size: 256, num_attention_heads: 5 },
    ...{ q_lora_rank: 144, kv_lora_rank: 160, qk_nope_head_dim: 32, qk_rope_head_dim: 16, v_head_dim: 48 },
  };
  const source = await readModelSource({ name: "deepseek-v3", dummy: true, overrides });
  const [whole] = await score(source, randomTokens(TOKEN_COUNT, 1), 1);
  const [split] = await score(source, randomTokens(TOKEN_COUNT, 1), 3);
  expect(largestError(split, whole)).toBeLessThan(F32_TOLERANCE);
});

test.each([
  ["deepseek-v3", { kv_lora_rank: 500 }, "kv_lora_rank is 500, which is not a multiple of 16"],
  ["deepseek-v3", { rope_interleave: false }, "rope_interleave is false"],
  ["deepseek-v3", { scoring_func: "softmax" }, 'scoring_func is "softmax"'],
  ["deepseek-v3", { moe_layer_freq: 2 }, "moe_layer_freq is 2"],
  ["deepseek-v2-lite", { topk_method: "noaux_tc" }, 'topk_method is "noaux_tc"'],
  ["deepseek-v2-lite", { norm_topk_prob: true }, "norm_topk_prob is true"],
])("%s with %j is refused by name", async (name, overrides, message) => {
  const source = await readModelSource({ name, dummy: true, overrides });
  expect(() => summarizeModel(source)).toThrow(message);
});
