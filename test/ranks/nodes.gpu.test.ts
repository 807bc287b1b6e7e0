/** Stages and nodes through NCCL, all on the first card. */

import { describe, expect, test } from "vitest";
import { loadAddon } from "../../src/program/addon.js";
import { greedy, openStream, promptOf, scratchFolder, serve } from "../e2e/helpers.js";
import { completeGreedily } from "../model/served.js";
import { randomTokens, writeTestCheckpoint } from "../support/checkpoints.js";
import { largestError, medianError, referenceLogprobs } from "../support/reference-model.js";
import type { Server } from "../support/server.js";
import { planNodes } from "./support.js";

const ON_CARD = ["--device", "cuda", "--num-gpu-blocks-override", "128", "--max-num-seqs", "4"];

describe.skipIf(loadAddon().probeCuda().cards.length === 0)("on CUDA", async () => {
  const written = await writeTestCheckpoint(scratchFolder(), { architecture: "qwen2", format: "bf16" });

  async function expectReference(server: Server) {
    const check = async (prompt: number[]) => {
      const { drawn, logprobs } = await completeGreedily(server, prompt, 12);
      const expected = referenceLogprobs(written, [...prompt, ...drawn]);
      expect(medianError(logprobs, expected)).toBeLessThan(0.06);
      expect(largestError(logprobs, expected)).toBeLessThan(0.36);
    };
    await Promise.all([3, 20, 70].map((length) => check(randomTokens(length, length))));
  }

  test("two stages in one process match the reference", async () => {
    await expectReference(await serve(written.folder, [...ON_CARD, "-pp", "2", "--device-ids", "0,0"]));
  });

  test.each(["-pp 2", "-tp 2", "-pp 2 --device-ids 0,0"])(
    "two nodes with %s match it, and fail when one is lost",
    async (flags) => {
      const nodes = await planNodes(written.folder, 2, [
        ...ON_CARD,
        ...flags.split(" "),
        "--max-num-batched-tokens",
        "32",
      ]);
      const other = nodes.spawn(1);
      const leader = await nodes.lead();
      await expectReference(leader);
      const stream = await openStream(leader, greedy(promptOf(4), 1000));
      other.process.kill("SIGKILL");
      await expect(stream.text).rejects.toThrow(/rank \d failed/);
      expect(await leader.exited).toBe(1);
    },
  );
});
