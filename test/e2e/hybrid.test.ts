import { beforeAll, expect, test } from "vitest";
import { randomTokens } from "../support/checkpoints.js";
import { writeFixture } from "../support/fixtures.js";
import type { Server } from "../support/server.js";
import { greedy, scratchFolder, serve } from "./helpers.js";

let folder: string;
beforeAll(async () => {
  ({ folder } = await writeFixture(scratchFolder(), "qwen3_5_moe", "bf16"));
});

async function complete(server: Server, prompt: number[], count: number) {
  const { choices, usage } = await server.client.completions.create(
    greedy(prompt, count, { logprobs: 0, return_token_ids: true }),
  );
  const tokens = (choices[0] as unknown as { token_ids: number[] }).token_ids;
  return { reply: { tokens, logprobs: choices[0].logprobs }, cached: usage?.prompt_tokens_details?.cached_tokens };
}

test("recurrent state is reused across turns and shared prompts, and changes no result", async () => {
  const [server, uncached] = await Promise.all([serve(folder), serve(folder, ["--no-enable-prefix-caching"])]);
  const expectReuse = async (prompt: number[], common: number) => {
    const { reply, cached } = await complete(server, prompt, 5);
    expect(cached).toBeGreaterThanOrEqual(common - 64);
    expect(reply).toEqual((await complete(uncached, prompt, 5)).reply);
  };

  const question = randomTokens(203, 1);
  const { reply } = await complete(server, question, 150);
  await expectReuse([...question, ...reply.tokens, ...randomTokens(20, 2)], 353);
  // As when a template drops the reply's reasoning.
  await expectReuse([...question.slice(0, -3), ...randomTokens(90, 3)], 200);

  const system = randomTokens(301, 4);
  for (const seed of [5, 6]) await complete(server, [...system, ...randomTokens(200, seed)], 1);
  await expectReuse([...system, ...randomTokens(200, 7)], 301);
});

test("chunks and preemption change no result", async () => {
  const tight = ["--max-num-batched-tokens", "7", "--num-gpu-blocks-override", "12", "--max-model-len", "128"];
  const [server, roomy] = await Promise.all([serve(folder, tight), serve(folder)]);
  const replies = (target: Server) =>
    Promise.all([1, 2, 3].map(async (seed) => (await complete(target, randomTokens(30, seed), 80)).reply));
  expect(await replies(server)).toEqual(await replies(roomy));
  expect(await server.metric("vllm:num_preemptions_total")).toBeGreaterThan(0);
});
