import { describe, expect, onTestFinished, test } from "vitest";
import { loadAddon } from "../../src/program/addon.js";
import { startServer } from "../support/server.js";
import { greedy, promptOf } from "./helpers.js";

const USERS = 16;
const REQUESTS = 40;

// Kernels overlap, so some faults show only at a real model's shapes, at full speed, in steps of every size.
describe.skipIf(loadAddon().probeCuda().cards.length === 0)("under a mixed load on CUDA", () => {
  test.each([
    ["static", { activation_scheme: "static" }],
    ["block", { weight_block_size: [128, 128] }],
  ])("every request to a small model with %s scales finishes", async (_, format) => {
    const overrides = JSON.stringify({ quantization_config: { quant_method: "fp8", ...format } });
    const model = ["qwen3-0.6b", "--load-format", "dummy", "--hf-overrides", overrides, "--served-model-name", "test"];
    const server = await startServer([...model, "--num-gpu-blocks-override", "2048", "--no-enable-prefix-caching"]);
    onTestFinished(server.stop);

    const user = async (_: unknown, index: number) => {
      for (let request = 0; request < REQUESTS; request++) {
        const variant = index * REQUESTS + request;
        const tokens = 128;
        const reply = await server.client.completions.create(greedy(promptOf(1 + ((variant * 37) % 200)), tokens));
        expect(reply.usage?.completion_tokens).toBe(tokens);
      }
    };
    await Promise.all(Array.from({ length: USERS }, user));
  });
});
