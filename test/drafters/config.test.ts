import { expect, test } from "vitest";
import { readSpeculativeConfig } from "../../src/drafters/config.js";

test.each([
  [{ method: "ngram" }, { speculation: { method: "ngram", most: 7, leastMatch: 2, adaptive: true } }],
  [{ model: "[ngram]", prompt_lookup_max: 4 }, { speculation: { method: "ngram", leastMatch: 4 } }],
  [{ method: "ngram", prompt_lookup_min: 3, prompt_lookup_max: 5 }, { speculation: { leastMatch: 3 } }],
  [{ method: "ngram", prompt_lookup_min: 1 }, { speculation: { leastMatch: 1 } }],
  [{ method: "qwen3_next_mtp", num_speculative_tokens: 2 }, { speculation: { method: "mtp", most: 2 } }],
  [
    { model: "a/EAGLE3-b", draft_tensor_parallel_size: 1 },
    { speculation: { method: "eagle3" }, model: "a/EAGLE3-b" },
  ],
  [
    { model: "a/b", revision: "v2", quantization: "fp8", disable_by_batch_size: 8 },
    { speculation: { method: "draft_model", quantize: true, mostLoad: 8 }, revision: "v2" },
  ],
])("%j is read as vLLM reads it", (values, expected) => {
  expect(readSpeculativeConfig(values)).toMatchObject(expected);
});

test.each([{ method: "none" }, { method: "ngram", num_speculative_tokens: 0 }])("%j turns it off", (values) => {
  expect(readSpeculativeConfig(values)).toEqual({});
});

test.each([
  [{}, "method is missing"],
  [{ method: "medusa" }, 'method is "medusa", which is not supported'],
  [{ method: "eagle3" }, "model is missing"],
  [{ method: "ngram", num_speculative_tokens: 8 }, "num_speculative_tokens must be a whole number from 0 to 7"],
  [
    { method: "ngram", prompt_lookup_min: 5, prompt_lookup_max: 3 },
    "prompt_lookup_min must be a whole number from 1 to 3",
  ],
  [{ method: "ngram", num_spec_tokens: 3 }, "num_spec_tokens is not supported"],
])("%j is refused", (values, message) => {
  expect(() => readSpeculativeConfig(values)).toThrow(`--speculative-config: ${message}`);
});
