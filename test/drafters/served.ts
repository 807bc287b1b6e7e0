import { beforeAll, describe, expect, test } from "vitest";
import { greedy, promptOf } from "../e2e/helpers.js";
import { withServer } from "../model/served.js";
import { writeTestCheckpoint } from "../support/checkpoints.js";
import { scratchFolders } from "../support/scratch-folders.js";
import type { Server } from "../support/server.js";
import { writeHead } from "./heads.js";

/** With so few tokens to choose from, even a random drafter is often right. */
const few = { allowed_token_ids: [51, 78, 99] };
const REQUESTS = [
  greedy(promptOf(90), 50, few),
  greedy(promptOf(9, 1), 50, { ...few, temperature: 1.5, seed: 3, presence_penalty: 0.4, n: 2 }),
  greedy(promptOf(30, 2), 50, { ...few, temperature: 2, seed: 4, min_tokens: 9, stop: "NcN" }),
  greedy(promptOf(12, 3), 20, { temperature: 1, seed: 5, ignore_eos: false, guided_regex: "(ab|cd){7}" }),
].map((request) => ({ ...request, logprobs: 1 }));

export const SMALL_CACHE = ["--num-gpu-blocks-override", "128", "--max-num-seqs", "8", "--max-model-len", "512"];

/** The second round hits the prefix cache. */
async function askTwice(server: Server) {
  const ask = () =>
    Promise.all(REQUESTS.map(async (request) => (await server.client.completions.create(request)).choices));
  return [await ask(), await ask()];
}

/** Each drafter on a model with and without recurrent state, against plain decoding on the same ranks. */
export function testServedDrafters(flags: string[]) {
  const newFolder = scratchFolders();
  const small = { architecture: "qwen3", format: "bf16", config: { num_hidden_layers: 1 } } as const;

  const folderOf = async (written: Promise<{ folder: string }>) => (await written).folder;
  const drafters = {
    ngram: async () => ({ method: "ngram" }),
    draft_model: async () => ({ model: await folderOf(writeTestCheckpoint(newFolder(), small)) }),
    eagle3: async () => (await writeHead(newFolder(), "speculators", "qwen3_moe")).drafter,
    mtp: async () => ({ method: "mtp" }),
  };
  const withMtp = (family: string) => () => folderOf(writeHead(newFolder(), "mtp", family, "block"));
  const dense = () => folderOf(writeTestCheckpoint(newFolder(), { architecture: "llama", format: "block" }));

  describe.each([
    ["dense", dense, ["ngram", "draft_model", "eagle3"]],
    ["latent", withMtp("deepseek_v3"), ["mtp"]],
    ["hybrid", withMtp("qwen3_5"), ["ngram", "draft_model", "eagle3", "mtp"]],
  ] as const)("%s", (_, write, methods) => {
    let command: string[];
    let plain: unknown;
    beforeAll(async () => {
      command = [await write(), ...flags, ...SMALL_CACHE, "--speculative-config"];
      plain = await withServer([...command, '{"method":"none"}'], askTwice);
    });

    test.each(methods)("%s changes no token and no logprob", async (method) => {
      const config = JSON.stringify({ ...(await drafters[method]()), adaptive: false });
      await withServer([...command, config], async (server) => {
        expect(await askTwice(server)).toEqual(plain);
        const [drafts, drafted, accepted] = await Promise.all(
          ["drafts", "draft_tokens", "accepted_tokens"].map((name) =>
            server.metric(`vllm:spec_decode_num_${name}_total`),
          ),
        );
        expect(Math.min(drafts, accepted, drafted - accepted)).toBeGreaterThan(10);
        expect(await server.metric("vllm:prefix_cache_hits_total")).toBeGreaterThan(0);
      });
    });
  });
}
