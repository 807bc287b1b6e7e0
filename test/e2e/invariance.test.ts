/** On the CPU, a request's tokens and logprobs are the same bits however the scheduler happens to run it. */

import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, expect, test } from "vitest";
import { writeTestCheckpoint } from "../support/checkpoints.js";
import { startServer } from "../support/server.js";
import { expectIdle, greedy, ON_CPU, promptOf, sabotage, scratchFolder, serve } from "./helpers.js";
import { askInTurn, askTogether } from "./invariance.js";

const { folder } = await writeTestCheckpoint(scratchFolder(), { architecture: "llama", format: "block" });
const nccl = join(scratchFolder(), "libnccl.so.2");

let solo: Awaited<ReturnType<typeof askInTurn>>;

beforeAll(async () => {
  const flags = ["--served-model-name", "test", "--no-enable-prefix-caching", "--max-num-seqs", "1"];
  const server = await startServer([folder, ...ON_CPU, ...flags]);
  solo = await askInTurn(server).finally(server.stop);
  expect(solo.map(([choice]) => choice.logprobs?.tokens?.length)).toEqual([300, 40, 60, 70 + 90, 21]);
  expect(new Set(solo[2].map((choice) => choice.text)).size).toBe(3);
});

test("among forty others on two threads, and again from the prefix cache", async () => {
  const server = await serve(folder, ["--threads", "2"]);
  const others = Array.from({ length: 40 }, (_, i) =>
    server.client.completions.create(greedy(promptOf(1 + 5 * i, 10 + i), 5 + i)),
  );
  expect(await askTogether(server)).toEqual(solo);
  await Promise.all(others);

  const hitsBefore = await server.metric("vllm:prefix_cache_hits_total");
  expect(await askTogether(server)).toEqual(solo);
  expect((await server.metric("vllm:prefix_cache_hits_total")) - hitsBefore).toBe(16 + 144 + 3 * 128);
  await expectIdle(server);
});

test.each([
  ["7", "4"],
  ["1", "256"],
])("in steps of %s tokens, with blocks of %s", async (tokens, blockSize) => {
  const server = await serve(folder, ["--max-num-batched-tokens", tokens, "--block-size", blockSize]);
  expect(await askTogether(server)).toEqual(solo);
});

test("through preemption", async () => {
  const server = await serve(folder, ["--num-gpu-blocks-override", "21"], sabotage({ stepMs: 1 }));
  expect(await askTogether(server)).toEqual(solo);
  expect(await server.metric("vllm:num_preemptions_total")).toBeGreaterThan(0);
  await expectIdle(server);
});

test("on two ranks, driven as two on one card are: with two steps in flight", async () => {
  const alone = await askInTurn(await serve(folder, ["-tp", "2", "--no-enable-prefix-caching"]));
  const promptLogprobs = (replies: typeof solo) => replies[3][0].logprobs?.token_logprobs?.slice(1, 70) ?? [];
  expect(promptLogprobs(alone)).toEqual(promptLogprobs(solo).map((logprob) => expect.closeTo(logprob, 0.5)));

  writeFileSync(nccl, "");
  const cards = [{ name: "Pretend", capability: 90, memoryBytes: 1e9 }];
  const flags = ["--device", "auto", "--device-ids", "0,0", "--num-gpu-blocks-override", "21", "--max-num-seqs", "8"];
  const server = await serve(folder, flags, sabotage({ cards }, { OCTAVO_NCCL_LIBRARY: nccl }));
  expect(server.log()).toContain("Using CUDA");
  expect(await askTogether(server)).toEqual(alone);
  await expectIdle(server);
});
