import { readFileSync } from "node:fs";
import { describe, expect, test } from "vitest";
import { largestError } from "../support/reference-model.js";
import { completeGreedily, withServer } from "./served.js";
import expected from "./trained/expected.json" with { type: "json" };

const TEXT = readFileSync(new URL("./trained/text.txt", import.meta.url), "utf8").replaceAll("\r\n", "\n");
const F32_TOLERANCE = 2e-3;

const perplexity = (logprobs: number[]) => Math.exp(-logprobs.reduce((sum, value) => sum + value) / logprobs.length);

describe.each(expected)("$model against transformers", ({ model, logprobs, greedy, perplexities }) => {
  const onCpu = (ranks: number) => [model, "--device", "cpu", "--tensor-parallel-size", String(ranks)];

  test.each([1, 2])("float32 logprobs and greedy text on %i ranks", (ranks) =>
    withServer([...onCpu(ranks), "--dtype", "float32"], async (server) => {
      expect(largestError((await completeGreedily(server, TEXT, 0)).logprobs, logprobs)).toBeLessThan(F32_TOLERANCE);
      expect(greedy.narrowestLead).toBeGreaterThan(2 * F32_TOLERANCE);
      expect((await completeGreedily(server, greedy.prompt, greedy.tokens)).text).toBe(greedy.prompt + greedy.text);
    }),
  );

  test.for([
    ["bf16", 1],
    ["bf16", 2],
    ["fp8", 1],
    ["fp8", 2],
  ] as const)(
    "perplexity in %s on %i ranks is that of the same rounding in PyTorch",
    async ([weights, ranks], { annotate }) => {
      const flags = [...onCpu(ranks), ...(weights === "fp8" ? ["--quantization", "fp8"] : [])];
      const actual = perplexity((await withServer(flags, (server) => completeGreedily(server, TEXT, 0))).logprobs);
      await annotate(`${actual.toFixed(2)}, against ${perplexities[weights].toFixed(2)} in PyTorch`);
      expect(Math.abs(actual / perplexities[weights] - 1)).toBeLessThan(0.005);
    },
  );
});
