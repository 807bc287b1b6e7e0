/** CUDA reads a prefix once for all the streams that share it. Their replies are held to a scoring as plain prompts. */

import { describe, expect, test } from "vitest";
import { loadAddon } from "../../src/program/addon.js";
import { completeGreedily, withServer } from "../model/served.js";
import { randomTokens, type TestConfig, writeTestCheckpoint } from "../support/checkpoints.js";
import { largestError, medianError } from "../support/reference-model.js";
import { greedy, promptOf, scratchFolder } from "./helpers.js";

// With 8 KV heads, 21 streams on this prefix are enough to share it.
const PREFIX = randomTokens(3000, 1);
const PROMPTS = Array.from({ length: 40 }, (_, index) => [...PREFIX, ...promptOf(3 + (index % 20), index)]);
const DRAWN = 60;
const HEADS = { hidden_size: 512, num_attention_heads: 8, num_key_value_heads: 8, max_position_embeddings: 4096 };
const DRAFTS = JSON.stringify({ method: "ngram", prompt_lookup_min: 1, adaptive: false });

/** So that a few keys stand out among thousands. */
function sharpen(name: string, values: Float32Array) {
  if (name.endsWith("q_proj.weight")) values.set(values.map((value) => 3 * value));
}

describe.skipIf(loadAddon().probeCuda().cards.length === 0)("streams on one prefix, with drafts and preemption", () => {
  test.each<[TestConfig, string]>([
    [{ sliding_window: null }, "0"],
    [{ sliding_window: 1500 }, "0"],
    [{ sliding_window: null, num_attention_heads: 15, num_key_value_heads: 15, hidden_size: 960 }, "0,0"],
  ])("%j on cards %s", async (changes, cards) => {
    const config = { ...HEADS, ...changes };
    const options = { architecture: "mistral", format: "bf16", config, adjust: sharpen } as const;
    const { folder } = await writeTestCheckpoint(scratchFolder(), options);
    const flags = ["--device", "cuda", "--num-gpu-blocks-override", "330", "--speculative-config", DRAFTS];
    await withServer([folder, "--device-ids", cards, ...flags], async (server) => {
      await server.client.completions.create(greedy(PREFIX, 1));
      const request = { ...greedy([], DRAWN, { logprobs: 0, return_token_ids: true }), prompt: PROMPTS };
      const { choices } = await server.client.completions.create(request);
      expect(await server.metric("vllm:spec_decode_num_draft_tokens_total")).toBeGreaterThan(0);
      expect(await server.metric("vllm:num_preemptions_total")).toBeGreaterThan(0);
      for (const choice of choices.filter(({ index }) => index % 6 === 3)) {
        const drawn = (choice as unknown as { token_ids: number[] }).token_ids;
        const { logprobs } = await completeGreedily(server, [...PROMPTS[choice.index], ...drawn], 1);
        const [actual, expected] = [choice.logprobs?.token_logprobs ?? [], logprobs.slice(-DRAWN - 1, -1)];
        expect(actual).toHaveLength(DRAWN);
        expect(medianError(actual, expected), `reply ${choice.index}`).toBeLessThan(0.03);
        expect(largestError(actual, expected), `reply ${choice.index}`).toBeLessThan(0.3);
      }
    });
  });
});
