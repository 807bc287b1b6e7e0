import { describe, expect, test } from "vitest";
import { requestOf } from "../engine/rig.js";
import { randomTokens, type TestCheckpointOptions, writeTestCheckpoint } from "../support/checkpoints.js";
import { writeFixture } from "../support/fixtures.js";
import { scratchFolders } from "../support/scratch-folders.js";
import { writeHead } from "./heads.js";
import { openEngine } from "./in-process.js";

const newFolder = scratchFolders();

/** Of three drafts a step, until the limit on the reply shortens them. `last` counts the reply's tokens. */
function expectVerdicts(verdicts: object[], length: number, isRight: (last: number, draft: number) => boolean) {
  const expected = [];
  for (let last = 0; last + 8 < length; last += 1 + expected[expected.length - 1].accepted) {
    expected.push({ drafted: 3, accepted: [0, 1, 2].find((draft) => !isRight(last, draft)) ?? 3 });
  }
  expect(verdicts.slice(0, expected.length)).toEqual(expected);
  expect(new Set(expected.map(({ accepted }) => accepted)).size).toBeGreaterThan(1);
}

test.each([
  ["mtp", "deepseek_v3"],
  ["mtp", "qwen3_next"],
  ["mtp", "qwen3_5"],
  ["eagle3", "qwen3_next"],
  ["speculators", "qwen3_moe"],
])("the %s head of %s drafts what transformers' layers do", async (kind, family) => {
  const { folder, drafter, prompt, allowed, reply, drafts } = await writeHead(newFolder(), kind, family);
  const generate = await openEngine(folder, { ...drafter, num_speculative_tokens: 3 });
  const { replies, verdicts } = generate(
    requestOf(prompt, { maxTokens: reply.length, sampling: { allowedTokens: allowed } }),
  );
  expect(replies).toMatchObject([{ tokens: reply }]);
  expectVerdicts(verdicts, reply.length, (last, draft) => drafts[last][draft] === reply[last + 1 + draft]);
});

type Edit = TestCheckpointOptions["edit"];

describe.each([
  ["dense", (edit?: Edit) => writeTestCheckpoint(newFolder(), { architecture: "llama", format: "bf16", edit })],
  ["hybrid", (edit?: Edit) => writeFixture(newFolder(), "qwen3_5", "bf16", edit)],
])("a %s model", (_, write) => {
  const sampling = { temperature: 0.9, topP: 0.9, seed: 5n, frequencyPenalty: 0.2 };
  const requests = [
    requestOf(randomTokens(70, 1), { maxTokens: 30, logprobs: 1 }),
    requestOf(randomTokens(5, 2), { maxTokens: 30, logprobs: 1, sampling }),
  ];

  test("that drafts for itself is always right, after a cache hit too", async () => {
    const { folder } = await write();
    const { replies } = (await openEngine(folder, { method: "none" }))(...requests);
    const generate = await openEngine(folder, { model: folder, num_speculative_tokens: 5 });
    for (const run of [generate(...requests), generate(...requests)]) {
      expect(run.replies).toEqual(replies);
      expect(run.verdicts.length).toBeGreaterThan(4);
      for (const { drafted, accepted } of run.verdicts) expect(accepted).toBe(drafted);
    }
  });

  test("gets from a draft model, after each rejection too, what that would say alone", async () => {
    const { folder } = await write();
    const skewed = await write((tensors) => {
      for (const [name, { values }] of tensors) if (name.endsWith("norm.weight")) values.fill(0.5, 0, 12);
    });
    const prompt = randomTokens(9, 3);
    const generate = await openEngine(folder, { model: skewed.folder, num_speculative_tokens: 3 });
    const { replies, verdicts } = generate(requestOf(prompt, { maxTokens: 80 }));
    const scoring = requestOf([...prompt, ...replies[0].tokens], { maxTokens: 0, promptLogprobs: 0 });
    const [{ promptLogprobs = [] }] = (await openEngine(skewed.folder, { method: "none" }))(scoring).replies;
    const ranks = promptLogprobs.slice(prompt.length - 1).map(({ rank }) => rank);
    expectVerdicts(verdicts, ranks.length, (last, draft) => ranks[last + 1 + draft] === 1);
  });
});

describe("a drafter that does not suit the model is refused", async () => {
  const write = (config = {}) => writeTestCheckpoint(newFolder(), { architecture: "llama", format: "bf16", config });
  const { folder } = await write();
  const gpt2 = { architecture: "gpt2", format: "bf16", config: { n_positions: 128 } } as const;

  test.each([
    ["The model has no MTP layer", async () => ({ method: "mtp" })],
    ["The draft model has 300 tokens", async () => ({ model: (await write({ vocab_size: 300 })).folder })],
    [
      "The draft model has 128 learned positions",
      async () => ({ model: (await writeTestCheckpoint(newFolder(), gpt2)).folder }),
    ],
    ["config.json: num_hidden_layers is 2", async () => ({ method: "eagle3", model: folder })],
  ])("%s", async (message, drafter) => {
    await expect(openEngine(folder, await drafter())).rejects.toThrow(`--speculative-config: ${message}`);
  });
});
