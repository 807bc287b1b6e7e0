import { describe, expect, test } from "vitest";
import type { ModelPlan } from "../../src/model/api.js";
import { TEST_FORMATS, type TestFormat } from "../support/checkpoint-formats.js";
import {
  quantizedAtLoad,
  randomTokens,
  TEST_ARCHITECTURES,
  type TestArchitecture,
  type TestCheckpoint,
  type TestCheckpointOptions,
  writeTestCheckpoint,
} from "../support/checkpoints.js";
import { F32_TOLERANCE, modelRanks } from "../support/model-ranks.js";
import { largestError, medianError, referenceLogprobs } from "../support/reference-model.js";
import { scratchFolders } from "../support/scratch-folders.js";
import { scalar, type TestTensor } from "../support/stored-tensors.js";

const newFolder = scratchFolders();
const score = modelRanks(5);
const TOKENS = [258, ...randomTokens(20, 1), 257];
const ARCHITECTURES = Object.keys(TEST_ARCHITECTURES) as TestArchitecture[];

const write = (options: TestCheckpointOptions) => writeTestCheckpoint(newFolder(), options);
const run = ({ folder, config }: TestCheckpoint, size: number, plan?: Partial<ModelPlan>) =>
  score({ folder, config, dummy: false }, TOKENS, size, plan);

async function expectToMatch(checkpoint: TestCheckpoint, sizes = [1, 2, 3, 4], plan?: Partial<ModelPlan>) {
  const expected = referenceLogprobs(checkpoint, TOKENS);
  for (const size of sizes) {
    const [first, ...others] = await run(checkpoint, size, plan);
    expect(largestError(first, expected), `${size} ranks`).toBeLessThan(F32_TOLERANCE);
    for (const other of others) expect(other).toEqual(first);
  }
}

function scaleValues(gains: Record<string, number>) {
  return (name: string, values: Float32Array) => {
    const gain = Object.entries(gains).find(([suffix]) => name.endsWith(suffix))?.[1];
    if (gain !== undefined) values.set(values.map((value) => value * gain));
  };
}

describe.each(ARCHITECTURES)("%s matches float64 on 1 to 4 ranks", (architecture) => {
  test.each(["bf16", "tensor", "static", "channel", "block"] as const)("in %s", async (format) => {
    await expectToMatch(await write({ architecture, format }));
  });

  test("with 16-bit activations", async () => {
    const checkpoint = await write({ architecture, format: "f16" });
    const expected = referenceLogprobs(checkpoint, TOKENS);
    for (const size of [1, 4]) {
      const [logprobs] = await run(checkpoint, size, { dtype: "bf16" });
      expect(medianError(logprobs, expected)).toBeLessThan(0.03);
      expect(largestError(logprobs, expected)).toBeLessThan(0.15);
    }
  });
});

test.each(["f32", "f16", "staticTransformers", "compressedStatic", "block16", "compressedBlock"] as const)(
  "%s in three files matches float64 on 1 to 4 ranks",
  async (format) => expectToMatch(await write({ architecture: "llama", format, files: 3 })),
);

describe("options of a config", () => {
  const yarn = { rope_type: "yarn", rope_theta: 500, factor: 4, original_max_position_embeddings: 256 };
  test.each<[TestArchitecture, object]>([
    ["gpt_bigcode", { multi_query: false }],
    ["gpt2", { scale_attn_by_inverse_layer_idx: true, activation_function: "relu", n_inner: 200 }],
    ["llama", { rope_scaling: { type: "linear", factor: 4 }, hidden_act: "gelu" }],
    ["llama", { rope_scaling: undefined, rope_theta: undefined, rope_parameters: yarn }],
    ["mistral", { sliding_window: null }],
    ["mistral", { layer_types: ["full_attention", "sliding_attention"] }],
    ["qwen2", { use_sliding_window: true, sliding_window: 6, max_window_layers: 1 }],
    ["qwen2", { use_sliding_window: false, sliding_window: 6, max_window_layers: 0 }],
    ["qwen3", { attention_bias: true, head_dim: 32 }],
  ])("%s with %j", async (architecture, config) => {
    await expectToMatch(await write({ architecture, format: "block", config }), [1, 3]);
  });
});

describe("uneven shards", () => {
  const nineHeads = { hidden_size: 216, num_attention_heads: 9, num_key_value_heads: 3 };
  // 200 × 328 matrices have a ragged 2 × 3 grid of scales, and neither side is a multiple of 16.
  const ragged = { hidden_size: 328, head_dim: 40, intermediate_size: 200 };
  test.each<[string, Partial<TestCheckpointOptions>, number[]]>([
    ["nine heads, cut inside KV groups and blocks", { config: nineHeads }, [2, 4, 5]],
    ["an MLP of five and a half blocks", { config: { intermediate_size: 704 } }, [1, 2, 4]],
    ["ragged blocks", { config: ragged }, [1, 2, 3]],
    ["ragged blocks in fused modules", { config: ragged, fused: true }, [1, 2, 3]],
    ["an MLP that is no multiple of 8", { config: { intermediate_size: 203 } }, [1, 3]],
    ["the same, ungated", { architecture: "gpt2", format: "channel", config: { n_inner: 203 } }, [1, 3]],
  ])("%s", async (_, options, sizes) => {
    await expectToMatch(await write({ architecture: "llama", format: "block", ...options }), sizes);
  });

  test("a rank with no part of the vocabulary", async () => {
    const checkpoint = await write({ architecture: "qwen2", format: "bf16", config: { vocab_size: 33 } });
    const tokens = TOKENS.map((token) => token % 33);
    const [logprobs] = await score({ folder: checkpoint.folder, config: checkpoint.config, dummy: false }, tokens, 4);
    expect(largestError(logprobs, referenceLogprobs(checkpoint, tokens))).toBeLessThan(F32_TOLERANCE);
  });

  test("matrices of several bands", async () => {
    const config = { hidden_size: 1024, head_dim: 8, intermediate_size: 4200, num_hidden_layers: 1 };
    await expectToMatch(await write({ architecture: "mistral", format: "f32", config }), [1]);
  });
});

describe("how tensors are stored", () => {
  test("a fused qkv_proj and gate_up_proj with one scale each", async () => {
    await expectToMatch(await write({ architecture: "llama", format: "static", fused: true }), [1, 4]);
  });

  test("queries, keys and values with very different scales", async () => {
    const adjust = scaleValues({
      "q_proj.weight": 0.1,
      "k_proj.weight": 10,
      "v_proj.weight": 75,
      "o_proj.weight": 1 / 75,
    });
    await expectToMatch(await write({ architecture: "mistral", format: "tensor", adjust }), [1, 2]);
  });

  test("modules left out of the quantisation, and a quantised head", async () => {
    const formatOf = (module: string) =>
      module === "lm_head" ? "block" : /0\.mlp|1.*o_proj/.test(module) ? "f32" : undefined;
    await expectToMatch(await write({ architecture: "llama", format: "block", formatOf }), [1, 4]);
  });

  test("a tied model that stores a head of its own uses it", async () => {
    const checkpoint = await write({ architecture: "llama", format: "bf16" });
    await expectToMatch({ ...checkpoint, config: { ...checkpoint.config, tie_word_embeddings: true } }, [2]);
  });

  test("GPT-2 without its prefix, and with its masks", async () => {
    const edit = (tensors: Map<string, TestTensor>) => {
      const renamed = [...tensors].map(([name, tensor]) => [name.replace("transformer.", ""), tensor] as const);
      tensors.clear();
      for (const [name, tensor] of renamed) tensors.set(name, tensor);
      tensors.set("h.0.attn.bias", scalar(1)).set("h.0.attn.masked_bias", scalar(-1e4));
    };
    await expectToMatch(await write({ architecture: "gpt2", format: "f32", edit }), [2]);
  });
});

describe("quantising at load", () => {
  test.each(["llama", "gpt2"] as const)(
    "gives each row of %s its own scale, and keeps large biases",
    async (architecture) => {
      const adjust = (name: string, values: Float32Array) => {
        if (name.endsWith("v_proj.bias")) values.set(values.map((value) => value + 50));
      };
      const checkpoint = await write({ architecture, format: "bf16", adjust });
      await expectToMatch(quantizedAtLoad(checkpoint), [1, 2, 3, 4], { quantize: true });
    },
  );

  test("leaves an FP8 checkpoint as it is", async () => {
    const formatOf = (module: string) => (module.endsWith("down_proj") ? "bf16" : undefined);
    await expectToMatch(await write({ architecture: "llama", format: "tensor", formatOf }), [2], { quantize: true });
  });
});

test("an FP8 cache holds keys and values beyond 448 only with the checkpoint's scales", async () => {
  const adjust = scaleValues({
    "k_proj.weight": 500,
    "v_proj.weight": 500,
    "q_proj.weight": 1 / 500,
    "o_proj.weight": 1 / 500,
  });
  const edit = (tensors: Map<string, TestTensor>) => {
    for (const layer of [0, 1]) {
      tensors.set(`model.layers.${layer}.self_attn.k_scale`, scalar(4));
      tensors.set(`model.layers.${layer}.self_attn.v_scale`, scalar(6));
    }
  };
  const errorOf = async (options: Partial<TestCheckpointOptions>) => {
    const checkpoint = await write({ architecture: "mistral", format: "bf16", adjust, ...options });
    const [logprobs] = await run(checkpoint, 2, { kvCache: "fp8" });
    return medianError(logprobs, referenceLogprobs(checkpoint, TOKENS));
  };
  expect(await errorOf({ edit })).toBeLessThan(0.1);
  expect(await errorOf({})).toBeGreaterThan(0.2);
});

describe("dummy weights", () => {
  const narrow = { hidden_size: 128, intermediate_size: 256, num_hidden_layers: 80, n_embd: 128, n_layer: 80 };
  test.each<[TestArchitecture, TestFormat]>([
    ["llama", "bf16"],
    ["llama", "static"],
    ["qwen2", "channel"],
    ["mistral", "block"],
    ["gpt_bigcode", "tensor"],
  ])("of %s in %s stay sane through 80 layers, and agree across rank counts", async (architecture, format) => {
    const shape = { model_type: architecture, vocab_size: 259, ...TEST_ARCHITECTURES[architecture], ...narrow };
    const source = { config: { ...shape, quantization_config: TEST_FORMATS[format].quantizationConfig }, dummy: true };
    const [alone] = await score(source, TOKENS, 1);
    const [split] = await score(source, TOKENS, 3);
    // Logits of unit deviation put logprobs about 1 either side of -log(259) - 0.5.
    const spread = medianError(alone, Array(alone.length).fill(-6));
    expect(spread).toBeGreaterThan(0.2);
    expect(spread).toBeLessThan(1.5);
    expect(largestError(split, alone)).toBeLessThan(1e-3);
  });
});
