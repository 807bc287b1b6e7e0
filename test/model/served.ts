import { expect, test } from "vitest";
import { TEST_FORMATS, type TestFormat } from "../support/checkpoint-formats.js";
import {
  quantizedAtLoad,
  randomTokens,
  type TestCheckpointOptions,
  writeTestCheckpoint,
} from "../support/checkpoints.js";
import { writeFixture } from "../support/fixtures.js";
import { largestError, medianError, referenceLogprobs } from "../support/reference-model.js";
import { scratchFolders } from "../support/scratch-folders.js";
import { type Server, startServer } from "../support/server.js";

export async function withServer<T>(flags: string[], use: (server: Server) => Promise<T>) {
  const server = await startServer([...flags, "--served-model-name", "test"]);
  try {
    return await use(server);
  } finally {
    await server.stop();
  }
}

/** The text and the logprobs cover the prompt too, but for its first token's logprob. */
export async function completeGreedily(server: Server, prompt: string | number[], count: number) {
  const extras = { ignore_eos: true, return_token_ids: true };
  const request = { model: "test", prompt, max_tokens: count, temperature: 0, echo: true, logprobs: 0, ...extras };
  const [choice] = (await server.client.completions.create(request)).choices;
  const drawn = (choice as unknown as { token_ids: number[] }).token_ids;
  return { text: choice.text, drawn, logprobs: choice.logprobs?.token_logprobs?.slice(1) ?? [] };
}

export interface ServedCase extends TestCheckpointOptions {
  quantize?: boolean;
  flags?: string[];
}

/** One prompt is short enough for 16-bit activations; the other takes FP8 ones, where the device has them. */
const PROMPTS = [randomTokens(7, 1), randomTokens(150, 2)];
const DRAWN = 24;

/** In the median. The reference rounds no activation; a bias added twice or a misplaced scale costs 0.5 or more. */
const TOLERANCE = { bf16: 0.06, f8: 0.2 };

/** CUDA ranks all share the first card. */
function placement(folder: string, device: string, ranks: number) {
  return [
    ...[folder, "--device", device, "--tensor-parallel-size", String(ranks)],
    ...(device === "cuda" ? ["--device-ids", Array(ranks).fill(0).join()] : []),
    ...["--num-gpu-blocks-override", "128", "--max-num-seqs", "4"],
  ];
}

async function expectToMatch(folder: string, device: string, ranks: number, options: ServedCase) {
  const { quantize, flags = [] } = options;
  const written = await writeTestCheckpoint(folder, options);
  const command = [...placement(folder, device, ranks), ...flags, ...(quantize ? ["--quantization", "fp8"] : [])];
  const replies = await withServer(command, async (server) => [
    await completeGreedily(server, PROMPTS[0], DRAWN),
    await completeGreedily(server, PROMPTS[1], DRAWN),
  ]);
  const f8Inputs = device === "cuda" && (quantize || "quantizationConfig" in TEST_FORMATS[options.format]);
  replies.forEach(({ drawn, logprobs }, index) => {
    const expected = referenceLogprobs(quantize ? quantizedAtLoad(written) : written, [...PROMPTS[index], ...drawn]);
    const tolerance = flags.includes("--kv-cache-dtype") || (f8Inputs && index === 1) ? TOLERANCE.f8 : TOLERANCE.bf16;
    expect(drawn).toHaveLength(DRAWN);
    expect(medianError(logprobs, expected), `prompt ${index}`).toBeLessThan(tolerance);
    expect(medianError(logprobs.slice(-DRAWN), expected.slice(-DRAWN)), `reply ${index}`).toBeLessThan(tolerance);
    expect(largestError(logprobs, expected), `prompt and reply ${index}`).toBeLessThan(6 * tolerance);
  });
}

/** Holds a server's prompt and reply logprobs to the float64 reference. */
export function testServedModels(device: "cpu" | "cuda", ranks: number, cases: ServedCase[]) {
  const newFolder = scratchFolders();
  for (const options of cases) {
    const { architecture, format, ...rest } = options;
    test(`${architecture} in ${format} ${JSON.stringify(rest)}`, () =>
      expectToMatch(newFolder(), device, ranks, options));
  }
}

/** Rounding can change a token's experts, so only medians count. The reply is held to a scoring of its own tokens. */
export function testServedFixtures(
  device: "cpu" | "cuda",
  ranks: number,
  cases: [family: string, format: TestFormat, ...flags: string[]][],
) {
  const newFolder = scratchFolders();
  for (const [family, format, ...flags] of cases) {
    test(`${family} in ${[format, ...flags].join(" ")} matches transformers`, async () => {
      const { folder, tokens, logprobs } = await writeFixture(newFolder(), family, format);
      const [first, rescored] = await withServer([...placement(folder, device, ranks), ...flags], async (server) => {
        const reply = await completeGreedily(server, tokens, DRAWN);
        return [reply, await completeGreedily(server, [...tokens, ...reply.drawn], 1)];
      });
      const f8Inputs = device === "cuda" && format !== "bf16" && !flags.includes("--max-num-batched-tokens");
      const tolerance = f8Inputs ? TOLERANCE.f8 : TOLERANCE.bf16;
      expect(medianError(first.logprobs.slice(0, -DRAWN), logprobs), "prompt").toBeLessThan(tolerance);
      expect(medianError(first.logprobs.slice(-DRAWN), rescored.logprobs.slice(-DRAWN - 1, -1)), "reply").toBeLessThan(
        tolerance,
      );
    });
  }
}
