import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { findInCatalogue } from "../../src/model/catalogue.js";
import { REPO, startMockHub } from "../checkpoint/hub/mock-hub.js";
import { sabotage, scratchFolder, serve, writeQuickModel } from "../e2e/helpers.js";
import { type ServerOptions, spawnCli } from "../support/server.js";

async function inspect(args: string[], options?: ServerOptions) {
  const cli = spawnCli(["inspect", ...args, "--json"], options);
  expect(await cli.exited, cli.log()).toBe(0);
  return JSON.parse(cli.log());
}

test("plans for cards that are not here", async () => {
  const report = await inspect(["llama-3.1-70b", "-tp", "2", "-pp", "2", "--nnodes", "2", "--card", "h100"]);
  expect(report).toMatchObject({ architecture: "llama", device: "H100", maxModelLength: 131_072 });
  expect(report.ranks.map(({ node, layers }) => [node, ...layers])).toEqual([
    [0, 40, 79],
    [0, 40, 79],
    [1, 0, 39],
    [1, 0, 39],
  ]);
  for (const { weightBytes, cacheBytes } of report.ranks) {
    // Meta gives the model 70.55 billion parameters.
    expect(weightBytes / ((2 * 70.55e9) / 4)).toBeCloseTo(1, 3);
    expect(cacheBytes).toBe(report.cacheTokens * 40 * 2 * 4 * 128 * 2);
  }
  const totals = report.ranks.map((rank) => rank.weightBytes + rank.workingBytes + rank.cacheBytes + rank.runtimeBytes);
  expect(Math.max(...totals) / report.deviceBytes).toBeCloseTo(0.92, 3);
});

test("divides DeepSeek-V3's experts, and keeps the whole latent cache on every rank", async () => {
  const layers = ["--hf-overrides", '{"num_hidden_layers":2,"first_k_dense_replace":1}'];
  const { ranks, cacheTokens } = await inspect([
    "deepseek-v3",
    ...layers,
    "-tp",
    "2",
    "-pp",
    "2",
    "-ep",
    "--card",
    "H200",
  ]);
  const [experts, attention, head] = [257 * 3 * 2048 * 7168, 187e6, 129_280 * 7168 * 2];
  expect(ranks[0].weightBytes / ((experts + attention + head) / 2)).toBeCloseTo(1, 1);
  for (const rank of ranks) expect(rank.cacheBytes).toBe(cacheTokens * (512 + 64) * 2);
  // Only the stage with experts has their scratch.
  expect(ranks[0].runtimeBytes - ranks[2].runtimeBytes).toBeGreaterThan(8192 * 8 * 2 * 7168);
});

test("reads each module's format from a folder, and gives the context that serve then has", async () => {
  const formatOf = (module: string) => (module.includes("mlp") ? "bf16" : undefined);
  const folders = [
    await writeQuickModel({ format: "channel" }),
    await writeQuickModel({ format: "channel", formatOf }),
  ];
  const flags = ["--device", "cpu", "--num-gpu-blocks-override", "10"];
  const [all, mixed] = await Promise.all(folders.map((folder) => inspect([folder, ...flags])));
  const [weights, scales] = [3 * 64 * 64, 3 * 64 * 4];
  expect(mixed.ranks[0].weightBytes - all.ranks[0].weightBytes).toBe(weights - scales);
  expect((await serve(folders[1], flags)).log()).toContain(`"maxModelLength":${mixed.maxModelLength},`);
});

test("reads a draft model's headers too", async () => {
  const edit = (tensors: Map<string, unknown>) => void tensors.delete("model.norm.weight");
  const drafter = JSON.stringify({ model: await writeQuickModel({ edit }) });
  const cli = spawnCli(["inspect", await writeQuickModel(), "--device", "cpu", "-sc", drafter]);
  expect(await cli.exited).toBe(1);
  expect(cli.log()).toContain("--speculative-config: The checkpoint lacks tensor model.norm.weight");
});

test("shows what a model that does not fit would need, and fails", async () => {
  const cli = spawnCli(["inspect", "llama-3.1-8b", "--card", "12GiB"]);
  expect(await cli.exited).toBe(1);
  expect(cli.log()).toMatch(/^ +0 +0 +0-31 +16\.06 GB/m);
  expect(cli.log()).toMatch(/error: The model needs 16\.9\d GB on the card, which has 12\.88 GB/);
});

const small = readFileSync(join(await writeQuickModel(), "config.json"), "utf8");
const large = JSON.stringify(findInCatalogue("llama-3.1-8b")?.config);
const cardOf = (memoryBytes: number) => [{ name: "Pretend", capability: 90, memoryBytes }];

test.each([
  ["too many ranks", small, ["--device", "cpu", "-tp", "5"], 1e9, /4 attention heads/],
  ["too many stages", small, ["--device", "cpu", "-pp", "2"], 1e9, /Lower --pipeline-parallel-size to 1/],
  ["too small a card", large, [], 12e9, /needs 16\.\d+ GB on Pretend, which has 12\.00 GB/],
  ["too long a context", large, ["--max-model-len", "100k"], 24e9, /100000 does not fit the KV cache/],
])("serve reports %s before it downloads the weights", async (_, config, flags, cardBytes, message) => {
  const hub = await startMockHub({ "config.json": config, "model.safetensors": "weights" });
  const env = { HF_ENDPOINT: hub.url, HF_HUB_CACHE: scratchFolder(), HF_HUB_OFFLINE: "", no_proxy: "127.0.0.1" };
  const cli = spawnCli(["serve", REPO, "--port", "0", ...flags], sabotage({ cards: cardOf(cardBytes) }, env));
  expect(await cli.exited).toBe(1);
  expect(cli.log()).toMatch(message);
  expect(hub.transfers().map(({ url }) => url.split("/").at(-1))).toEqual(["config.json"]);
});
