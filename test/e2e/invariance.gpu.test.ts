/** With --deterministic, CUDA gives a request the same tokens and logprobs however the scheduler happens to run it. */

import { beforeAll, describe, expect, test } from "vitest";
import { loadAddon } from "../../src/program/addon.js";
import { withServer } from "../model/served.js";
import type { TestFormat } from "../support/checkpoint-formats.js";
import { type TestCheckpointOptions, writeTestCheckpoint } from "../support/checkpoints.js";
import { writeFixture } from "../support/fixtures.js";
import type { Server } from "../support/server.js";
import { greedy, promptOf, scratchFolder } from "./helpers.js";
import { askInTurn, askTogether } from "./invariance.js";

type Model = (folder: string) => Promise<{ folder: string }>;

const dense =
  (options: TestCheckpointOptions): Model =>
  (folder) =>
    writeTestCheckpoint(folder, options);
const fixture =
  (family: string, format: TestFormat): Model =>
  (folder) =>
    writeFixture(folder, family, format);

const MODELS: [name: string, Model, flags: string[]][] = [
  ["llama", dense({ architecture: "llama", format: "block" }), []],
  ["qwen3 with an FP8 cache", dense({ architecture: "qwen3", format: "static" }), ["--kv-cache-dtype", "fp8"]],
  [
    "gpt_bigcode with generic kernels",
    dense({ architecture: "gpt_bigcode", format: "bf16" }),
    ["--kernels", "generic"],
  ],
  ["deepseek_v3", fixture("deepseek_v3", "block"), []],
  ["qwen3_next", fixture("qwen3_next", "block"), []],
  ["kimi_linear", fixture("kimi_linear", "bf16"), []],
];
const drafting = (config: object) => ["--speculative-config", JSON.stringify(config)];
const ALONE = ["--no-enable-prefix-caching", "--max-num-seqs", "1", ...drafting({ method: "none" })];

async function askInCrowd(server: Server, size: number) {
  const others = Array.from({ length: size }, (_, i) =>
    server.client.completions.create(greedy(promptOf(1 + ((7 * i) % 90), 10 + i), 5 + ((11 * i) % 150))),
  );
  return (await Promise.all([askTogether(server), ...others]))[0];
}

async function startWith(model: Model, common: string[]) {
  const { folder } = await model(scratchFolder());
  return <T>(flags: string[], use: (server: Server) => Promise<T>) =>
    withServer([folder, "--device", "cuda", "--num-gpu-blocks-override", "4096", ...common, ...flags], use);
}

describe.skipIf(loadAddon().probeCuda().cards.length === 0)("on CUDA", () => {
  describe.each(MODELS)("%s", (_, model, flags) => {
    let serve: Awaited<ReturnType<typeof startWith>>;
    let solo: Awaited<ReturnType<typeof askInTurn>>;
    beforeAll(async () => {
      serve = await startWith(model, ["--deterministic", ...flags]);
      solo = await serve(ALONE, askInTurn);
    });

    test.concurrent("among 200 others, again from the prefix cache, and with drafts", () =>
      serve(drafting({ method: "ngram", prompt_lookup_min: 1, adaptive: false }), async (server) => {
        expect(await askInCrowd(server, 200)).toEqual(solo);
        const hitsBefore = await server.metric("vllm:prefix_cache_hits_total");
        expect(await askTogether(server)).toEqual(solo);
        expect(await server.metric("vllm:prefix_cache_hits_total")).toBeGreaterThan(hitsBefore);
        expect(await server.metric("vllm:spec_decode_num_draft_tokens_total")).toBeGreaterThan(0);
      }));

    test.concurrent("through preemption, in steps of 7 tokens", () =>
      serve(["--num-gpu-blocks-override", "21", "--max-num-batched-tokens", "7"], async (server) => {
        expect(await askTogether(server)).toEqual(solo);
        expect(await server.metric("vllm:num_preemptions_total")).toBeGreaterThan(0);
      }));
  });

  test("without the flag, a crowd changes the bits", async () => {
    const serve = await startWith(MODELS[0][1], ["--no-enable-prefix-caching"]);
    await serve([], async (server) => expect(await askInCrowd(server, 200)).not.toEqual(await askInTurn(server)));
  });

  // Ranks that share a card take turns at it, so the replies are short.
  test.each([2, 3])("on %i ranks", async (ranks) => {
    const config = { hidden_size: 384, num_attention_heads: 6, num_key_value_heads: 3 };
    const placement = ["-tp", String(ranks), "--device-ids", Array(ranks).fill(0).join()];
    const serve = await startWith(dense({ architecture: "llama", format: "bf16", config }), ["--deterministic"]);
    const ask = async (server: Server, length: number) =>
      (await server.client.completions.create(greedy(promptOf(length, length), 6, { logprobs: 1 }))).choices[0]
        .logprobs;
    const oneRank = await serve([], (server) => ask(server, 40));
    await serve([...placement, "--no-enable-prefix-caching"], async (server) => {
      const alone = await ask(server, 40);
      expect(alone?.token_logprobs?.[0]).toBeCloseTo(oneRank?.token_logprobs?.[0] ?? Number.NaN, 0.5);
      const crowd = await Promise.all([900, 333, 40, 7].map((length) => ask(server, length)));
      expect(crowd[2]).toEqual(alone);
    });
  });
});
