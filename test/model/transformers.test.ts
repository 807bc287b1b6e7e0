import { describe, expect, test } from "vitest";
import type { ModelPlan } from "../../src/model/api.js";
import type { TestConfig } from "../support/checkpoints.js";
import { FIXTURES, writeFixture } from "../support/fixtures.js";
import { F32_TOLERANCE, modelRanks } from "../support/model-ranks.js";
import { largestError } from "../support/reference-model.js";
import { scratchFolders } from "../support/scratch-folders.js";
import type { TestTensor } from "../support/stored-tensors.js";

const newFolder = scratchFolders();
const score = modelRanks(4);
const TOKEN_COUNT = 30;

async function expectToMatch(
  { folder, config, tokens, logprobs }: Awaited<ReturnType<typeof writeFixture>>,
  sizes: number[],
  plan?: Partial<ModelPlan>,
) {
  for (const size of sizes) {
    const [first, ...others] = await score({ folder, config, dummy: false }, tokens.slice(0, TOKEN_COUNT), size, plan);
    expect(largestError(first, logprobs.slice(0, TOKEN_COUNT - 1)), `${size} ranks`).toBeLessThan(F32_TOLERANCE);
    for (const other of others) expect(other).toEqual(first);
  }
}

describe.each(FIXTURES)("%s matches transformers", (family) => {
  test("in bf16", async () => expectToMatch(await writeFixture(newFolder(), family, "bf16"), [1, 3]));

  test("in block FP8, also with whole experts on each rank", async () => {
    const fixture = await writeFixture(newFolder(), family, "block");
    await expectToMatch(fixture, [1, 2, 4]);
    await expectToMatch(fixture, [2], { expertParallel: true });
  });
});

describe("a release that differs from what transformers saves", () => {
  type Tensors = Map<string, TestTensor>;

  function rename(tensors: Tensors, from: string, to: string) {
    for (const [name, tensor] of [...tensors]) {
      if (name.includes(from) && tensors.delete(name)) tensors.set(name.replace(from, to), tensor);
    }
  }

  function releasedKimi(tensors: Tensors, config: TestConfig) {
    rename(tensors, "layers.0.block_sparse_moe", "layers.0.mlp");
    for (const key of ["layer_types", "mlp_layer_types", "linear_num_heads"]) delete config[key];
    config.linear_attn_config = { kda_layers: [1, 3], full_attn_layers: [2], num_heads: 4, head_dim: 128 };
    config.head_dim = 72;
  }

  function releasedNext(tensors: Tensors, config: TestConfig) {
    tensors.set("mtp.fc.weight", { dtype: "BF16", shape: [1, 1], values: new Float32Array(1) });
    Object.assign(config, { layer_types: null, full_attention_interval: 2, rope_parameters: null, rope_theta: 10_000 });
  }

  function textOnly(tensors: Tensors, config: TestConfig) {
    rename(tensors, "model.language_model.", "model.");
    Object.assign(config, config.text_config, { text_config: undefined });
  }

  test.each([
    ["kimi_linear", releasedKimi],
    ["qwen3_next", releasedNext],
    ["qwen3_5", textOnly],
  ])("%s", async (family, edit) => expectToMatch(await writeFixture(newFolder(), family, "bf16", edit), [1]));
});
