import { describe } from "vitest";
import { loadAddon } from "../../src/program/addon.js";
import { testRowParallelBias } from "../layers/row-parallel-bias.js";
import { FIXTURES } from "../support/fixtures.js";
import { testServedFixtures, testServedModels } from "./served.js";

describe.skipIf(loadAddon().probeCuda().cards.length === 0)("on CUDA", () => {
  testRowParallelBias("cuda");

  describe.concurrent("one rank", () =>
    testServedModels("cuda", 1, [
      { architecture: "gpt2", format: "f32" },
      { architecture: "gpt_bigcode", format: "bf16" },
      { architecture: "llama", format: "bf16" },
      { architecture: "mistral", format: "f16" },
      { architecture: "granite", format: "bf16" },
      { architecture: "qwen2", format: "bf16", flags: ["--enforce-eager"] },
      { architecture: "qwen3", format: "bf16" },
      { architecture: "gpt2", format: "bf16", quantize: true },
      { architecture: "gpt_bigcode", format: "static" },
      { architecture: "llama", format: "static", config: { intermediate_size: 704 } },
      { architecture: "mistral", format: "tensor", flags: ["--kv-cache-dtype", "fp8"] },
      { architecture: "granite", format: "channel" },
      { architecture: "qwen2", format: "block16", config: { hidden_size: 328, head_dim: 64, intermediate_size: 200 } },
      { architecture: "qwen3", format: "block", flags: ["--max-num-batched-tokens", "7"] },
    ]));

  describe.concurrent.each(FIXTURES)("fixture", (family) =>
    testServedFixtures("cuda", 1, [
      [family, "bf16"],
      [family, "block"],
      [family, "block", "--max-num-batched-tokens", "7"],
    ]),
  );

  describe("fixtures on two ranks", () =>
    testServedFixtures("cuda", 2, [
      ["kimi_linear", "block"],
      ["qwen3_5", "bf16"],
      ["deepseek_v2", "bf16", "--enable-expert-parallel"],
    ]));

  // Ranks that share a card take turns at it, so these run one at a time.
  describe("two ranks", () =>
    testServedModels("cuda", 2, [
      { architecture: "gpt2", format: "bf16" },
      { architecture: "gpt_bigcode", format: "static" },
      {
        architecture: "llama",
        format: "block",
        config: { hidden_size: 192, num_attention_heads: 3, num_key_value_heads: 1, intermediate_size: 120 },
      },
    ]));
});
