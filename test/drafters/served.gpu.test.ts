import { describe, expect, test } from "vitest";
import { loadAddon } from "../../src/program/addon.js";
import { greedy, promptOf } from "../e2e/helpers.js";
import { completeGreedily, withServer } from "../model/served.js";
import { writeFixture } from "../support/fixtures.js";
import { medianError } from "../support/reference-model.js";
import { scratchFolders } from "../support/scratch-folders.js";
import { SMALL_CACHE, testServedDrafters } from "./served.js";

describe.skipIf(loadAddon().probeCuda().cards.length === 0)("on CUDA", () => {
  const newFolder = scratchFolders();
  const flags = ["--device", "cuda", "--deterministic"];
  describe("one rank", () => testServedDrafters(flags));
  describe("two ranks", () => testServedDrafters([...flags, "--device-ids", "0,0"]));

  test.concurrent.each([
    ["qwen3_next", []],
    ["kimi_linear", []],
    ["deepseek_v3", []],
    ["qwen3_5", ["--kernels", "generic", "--enforce-eager"]],
  ])("by default, %s %j gives a drafted reply the logprobs that it gives as a prompt", async (family, more) => {
    const { folder } = await writeFixture(newFolder(), family, "bf16");
    const command = [folder, "--device", "cuda", ...more, ...SMALL_CACHE, "-sc", '{"method":"ngram","adaptive":false}'];
    await withServer(command, async (server) => {
      const prompt = promptOf(20);
      const draws = { temperature: 4, seed: 1, allowed_token_ids: [51, 78], logprobs: 0, return_token_ids: true };
      const [choice] = (await server.client.completions.create(greedy(prompt, 400, draws))).choices;
      const reply = (choice as unknown as { token_ids: number[] }).token_ids;
      const scored = (await completeGreedily(server, [...prompt, ...reply], 1)).logprobs.slice(prompt.length - 1, -1);
      expect(medianError(choice.logprobs?.token_logprobs ?? [], scored)).toBeLessThan(0.03);
      expect(await server.metric("vllm:spec_decode_num_accepted_tokens_total")).toBeGreaterThan(50);
    });
  });
});
