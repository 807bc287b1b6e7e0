/** Whole servers as nodes on loopback. CPU ranks go through all that CUDA ranks do, but for NCCL itself. */

import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import {
  greedy,
  ON_CPU,
  openStream,
  PATIENCE,
  promptOf,
  sabotage,
  scratchFolder,
  serve,
  writeQuickModel,
} from "../e2e/helpers.js";
import { spawnCli } from "../support/server.js";
import { CRAMPED, mixedReplies, planNodes } from "./support.js";

const config = { hidden_size: 64, intermediate_size: 64, num_hidden_layers: 3, max_position_embeddings: 32_768 };
const folder = await writeQuickModel({ config });
const endless = greedy(promptOf(4), 20_000);

test("three nodes that split two stages of three ranks give one machine's bits, and stop together", async () => {
  const gpt2 = { architecture: "gpt2", config: { n_embd: 64 } } as const;
  const [folder, copy] = [await writeQuickModel(gpt2), await writeQuickModel({ ...gpt2, files: 2 })];
  const nodes = await planNodes(folder, 3, [...CRAMPED, "-tp", "3", "-pp", "2"]);
  const others = [1, 2].map((node) => nodes.spawn(node, copy));
  const [leader, alone] = await Promise.all([nodes.lead(), serve(folder, [...CRAMPED, "-tp", "3"])]);
  expect(await mixedReplies(leader)).toEqual(await mixedReplies(alone));
  leader.process.kill("SIGTERM");
  expect(await Promise.all([leader, ...others].map(({ exited }) => exited))).toEqual([0, 0, 0]);
});

test("a node that is told to stop works on until the open streams have ended", async () => {
  const nodes = await planNodes(folder, 2, ["-pp", "2"], sabotage({ stepMs: 10 }));
  const other = nodes.spawn(1);
  const leader = await nodes.lead();
  const stream = await openStream(leader, greedy(promptOf(4), 60, { allowed_token_ids: [97, 98] }));
  other.process.kill("SIGTERM");
  expect(await stream.text).toMatch(/^[ab]{60}$/);
  expect([await leader.exited, await other.exited]).toEqual([0, 0]);
});

describe("a lost node", () => {
  test.each([
    ["SIGKILL", "its connection closed"],
    ["SIGSTOP", "it did not answer for 8 s"],
  ] as const)("fails the open streams and the group: %s", async (signal, cause) => {
    const nodes = await planNodes(folder, 2, ["-pp", "2"], sabotage({ stepMs: 10 }));
    const other = nodes.spawn(1);
    const leader = await nodes.lead();
    const stream = await openStream(leader, endless);
    other.process.kill(signal);
    await expect(stream.text).rejects.toThrow("rank 1 failed");
    expect(await leader.exited).toBe(1);
    expect(leader.log()).toContain(`Rank 1 failed: node 1 was lost: ${cause}`);
  });

  test("is named on every node when one of its ranks throws", async () => {
    const trigger = join(scratchFolder(), "trigger");
    const nodes = await planNodes(folder, 2, ["-pp", "2"], sabotage({ fault: { rank: 1, kind: "throw", trigger } }));
    const both = [nodes.spawn(1), await nodes.lead()] as const;
    writeFileSync(trigger, "");
    expect((await both[1].post("/v1/completions", endless)).status).toBe(500);
    for (const node of both) {
      expect(await node.exited).toBe(1);
      expect(node.log()).toContain("Rank 1 failed: injected fault");
    }
  });

  test("ends the others when it is node 0, and they are idle", async () => {
    const nodes = await planNodes(folder, 2, ["-tp", "2"]);
    const [leader, other] = [0, 1].map((node) => nodes.spawn(node));
    await expect.poll(other.log, PATIENCE).toContain("Node 1 is ready");
    leader.process.kill("SIGKILL");
    expect(await other.exited).toBe(1);
    expect(other.log()).toContain("node 0 was lost");
  });
});

test("nodes that differ in their weights and settings all say how", async () => {
  const adjust = (name: string, values: Float32Array) => name.includes("layers.1.mlp.up") && values.reverse();
  const nodes = await planNodes(folder, 2, ["-pp", "2"]);
  const both = [nodes.spawn(0), nodes.spawn(1, await writeQuickModel({ config, adjust }), ["--block-size", "32"])];
  for (const node of both) {
    expect(await node.exited).toBe(1);
    expect(node.log()).toMatch(/differ: --block-size is 16 on node 0 and 32 on node 1; the weights' fingerprint is/);
  }
});

test("nodes that are given different sizes of KV cache say so", async () => {
  const nodes = await planNodes(folder, 2, ["-pp", "2"]);
  const both = ["64", "8"].map((blocks, node) => nodes.spawn(node, folder, ["--num-gpu-blocks-override", blocks]));
  for (const node of both) {
    await expect.poll(node.log, PATIENCE).toMatch(/differ|Serving|is ready/);
    expect(node.log()).toContain("differ: --num-gpu-blocks-override is 64 on node 0 and 8 on node 1");
    expect(await node.exited).toBe(1);
  }
});

test("several nodes do not start without a secret", async () => {
  const flags = [...ON_CPU, "--port", "0", "-pp", "2", "--nnodes", "2"];
  const cli = spawnCli(["serve", folder, ...flags], { env: { OCTAVO_NODE_SECRET: "too short" } });
  expect(await cli.exited).toBe(1);
  expect(cli.log()).toMatch(/OCTAVO_NODE_SECRET, of 32 random characters/);
});
