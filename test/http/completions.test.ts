import { describe, expect, test } from "vitest";
import { loadTextModel } from "../../src/text/text-model.js";
import { bytesOf, END_OF_TEXT, loadFiles, sentencePieceDefinition, TURN_END } from "../text/folders.js";
import { COMPLETIONS, jsonOf, startApi } from "./harness.js";

test("a batch has a choice for each prompt and n, and counts each prompt once", async () => {
  const api = await startApi();
  const reply = await api.json(COMPLETIONS, { prompt: ["abcd", [1, 2]], n: 2, max_tokens: 3, return_token_ids: true });
  expect(reply).toEqual({
    id: expect.stringMatching(/^cmpl-/),
    object: "text_completion",
    created: expect.any(Number),
    model: "acme/tiny",
    choices: [bytesOf("abcd"), bytesOf("abcd"), [1, 2], [1, 2]].map((prompt_token_ids, index) => ({
      index,
      text: "xxx",
      logprobs: null,
      finish_reason: "length",
      stop_reason: null,
      prompt_token_ids,
      token_ids: [120, 120, 120],
    })),
    usage: { prompt_tokens: 6, completion_tokens: 12, total_tokens: 18, prompt_tokens_details: { cached_tokens: 3 } },
  });
});

describe.each([1, 5])("with %i tokens an event, streamed and whole text agree", (tokensPerStep) => {
  const colours = bytesOf("red green blue");
  test.each([
    ["characters of several tokens", bytesOf("🦩 鱻"), { max_tokens: 8 }, ["🦩 鱻", "length", null, 8]],
    ["a cut-off character", bytesOf("🦩 鱻"), { max_tokens: 7 }, ["🦩 \ufffd", "length", null, 7]],
    ["a stop string", colours, { stop: ["en bl"] }, ["red gre", "stop", "en bl", 12]],
    [
      "a stop string that never ends",
      colours,
      { stop: "blues", max_tokens: 14 },
      ["red green blue", "length", null, 14],
    ],
    ["a kept stop string", colours, { stop: "gr", include_stop_str_in_output: true }, ["red gr", "stop", "gr", 6]],
    ["a stop string before min_tokens", colours, { stop: "e", min_tokens: 2 }, ["red gr", "stop", "e", 7]],
    ["a stop token", colours, { stop_token_ids: [32] }, ["red", "stop", 32, 4]],
    ["a kept stop token", colours, { stop_token_ids: [32], include_stop_str_in_output: true }, ["red ", "stop", 32, 4]],
    ["the end token", [97, END_OF_TEXT, TURN_END], {}, ["a", "stop", null, 3]],
    ["an ignored end token", [97, TURN_END], { ignore_eos: true }, ["aaaaaaaa", "length", null, 16]],
    ["special tokens", [END_OF_TEXT, TURN_END], { skip_special_tokens: false }, ["<|endoftext|>", "stop", null, 2]],
    ["an echo", colours, { echo: true, max_tokens: 3 }, ["Say red", "length", null, 3]],
  ])("on %s", async (_name, script, fields, expected) => {
    const api = await startApi();
    Object.assign(api.engine, { script, tokensPerStep });
    const body = { prompt: "Say ", ...fields };
    const { choices, usage } = await api.json(COMPLETIONS, body);
    expect([choices[0].text, choices[0].finish_reason, choices[0].stop_reason, usage.completion_tokens]).toEqual(
      expected,
    );

    const chunks = await api.stream(COMPLETIONS, { ...body, stream_options: { include_usage: true } });
    expect(chunks.pop()).toMatchObject({ choices: [], usage });
    const deltas = chunks.map((chunk) => chunk.choices[0]);
    expect(deltas.map((delta) => delta.text).join("")).toBe(expected[0]);
    expect(deltas.filter((delta) => delta.finish_reason)).toEqual([{ ...choices[0], text: deltas.at(-1).text }]);
    expect(api.engine.open.size).toBe(0);
  });
});

test("every chunk can carry usage, also one with no text", async () => {
  const api = await startApi();
  api.engine.script = [260];
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const chunks = await api.stream(COMPLETIONS, { prompt: [1], max_tokens: 3, stream_options });
  expect(chunks.map((chunk) => chunk.usage.completion_tokens)).toEqual([1, 2, 3, 3]);
});

describe("logprobs", () => {
  test("cover an echoed prompt and the one new token, even an end token", async () => {
    const api = await startApi();
    api.engine.script = [TURN_END];
    const reply = await api.json(COMPLETIONS, { prompt: [bytesOf("aéb")], echo: true, logprobs: 1, max_tokens: 1 });
    expect(reply.choices[0].text).toBe("aéb");
    expect(reply.choices[0].logprobs).toEqual({
      tokens: ["a", "\ufffd", "\ufffd", "b", "<|im_end|>"],
      token_logprobs: [null, -1.95, -1.69, -0.98, -2.58],
      top_logprobs: [
        null,
        { A: -0.001, "\ufffd": -1.95 },
        { A: -0.001, "\ufffd": -1.69 },
        { A: -0.001, b: -0.98 },
        { A: -0.001, "<|im_end|>": -2.58 },
      ],
      text_offset: [0, 1, 1, 2, 3],
    });
  });

  test("count the special tokens that an echoed text spells, and not one that the tokenizer adds", async () => {
    const api = await startApi({ text: await loadFiles({ "tokenizer.json": sentencePieceDefinition("metaspace") }) });
    const body = { prompt: "a🦩</s>b", echo: true, logprobs: 0, max_tokens: 1 };
    const [{ text, logprobs }] = (await api.json(COMPLETIONS, body)).choices;
    expect(text).toBe("a🦩</s>bu");
    expect(logprobs.tokens).toEqual(["<s>", " a", ..."\ufffd".repeat(4), "</s>", "b", "u"]);
    expect(logprobs.text_offset).toEqual([0, 0, 1, 1, 1, 1, 2, 6, 7]);
  });

  test("keep their offsets across chunks, and can name tokens by id", async () => {
    const api = await startApi();
    const body = { prompt: "ab", logprobs: 0, max_tokens: 2, return_tokens_as_token_ids: true };
    const chunks = await api.stream(COMPLETIONS, body);
    expect(chunks.map((chunk) => chunk.choices[0].logprobs)).toMatchObject([
      { tokens: ["token_id:120"], text_offset: [0] },
      { tokens: ["token_id:120"], text_offset: [1] },
    ]);
  });

  test("can score a prompt that fills the context", async () => {
    const api = await startApi({}, { maxModelLength: 2 });
    const reply = await api.json(COMPLETIONS, { prompt: "ab", echo: true, max_tokens: 0, prompt_logprobs: 1 });
    expect(reply.choices[0]).toMatchObject({ text: "ab", logprobs: null, finish_reason: "length" });
    expect(reply.choices[0].prompt_logprobs).toEqual([
      null,
      { 65: { logprob: -0.001, rank: 1, decoded_token: "A" }, 98: { logprob: -0.98, rank: 3, decoded_token: "b" } },
    ]);
  });
});

describe("the engine gets", () => {
  test("each field, and the checkpoint's defaults for the rest", async () => {
    const api = await startApi({
      text: await loadFiles({ "generation_config.json": { temperature: 0.6, top_k: 20 } }),
    });
    await api.json(COMPLETIONS, {
      prompt: "abcde",
      truncate_prompt_tokens: 2,
      max_tokens: 5,
      min_tokens: 2,
      temperature: null,
      top_p: 0.9,
      min_p: 0.1,
      repetition_penalty: 1.2,
      presence_penalty: -1,
      frequency_penalty: 0.5,
      seed: 7,
      logit_bias: { 5: 500, 6: -1.5 },
      allowed_token_ids: [120, 5, 120],
      stop_token_ids: [9],
      cache_salt: "tenant",
      never_heard_of: { it: true },
    });
    expect(api.engine.requests).toEqual([
      {
        prompt: Int32Array.from(bytesOf("de")),
        maxTokens: 5,
        minTokens: 2,
        stopTokens: [9, TURN_END],
        cacheSalt: "tenant",
        sampling: {
          temperature: 0.6,
          topK: 20,
          topP: 0.9,
          minP: 0.1,
          repetitionPenalty: 1.2,
          presencePenalty: -1,
          frequencyPenalty: 0.5,
          seed: 7n,
          logitBias: new Map([
            [5, 100],
            [6, -1.5],
          ]),
          allowedTokens: [120, 5],
        },
      },
    ]);
  });

  test("safe values in place of extreme ones", async () => {
    const api = await startApi();
    await api.json(COMPLETIONS, { prompt: "a", temperature: 1e-30, top_k: 5_000_000, top_p: 1e-60, seed: -2 });
    const { temperature, topK, topP, seed } = api.engine.requests[0].sampling;
    expect([temperature, topK, Math.fround(topP) > 0, seed]).toEqual([0, 0, true, 2n ** 64n - 2n]);
  });

  test("a different seed for every choice, which repeats only if the request has one", async () => {
    const api = await startApi();
    for (const seed of [1, 1, 2, undefined, -1, -1]) await api.json(COMPLETIONS, { prompt: "a", n: 2, seed });
    const seeds = api.engine.requests.map((request) => request.sampling.seed);
    expect(seeds.slice(0, 2)).toEqual(seeds.slice(2, 4));
    expect(new Set(seeds).size).toBe(10);
  });

  test("no more than fits the context", async () => {
    const api = await startApi({}, { maxModelLength: 10 });
    await api.json(COMPLETIONS, { prompt: "abcdefg" });
    await api.json(COMPLETIONS, { prompt: "a".repeat(50), truncate_prompt_tokens: -1, max_tokens: 4 });
    expect(api.engine.requests.flatMap(({ prompt, maxTokens }) => [prompt.length, maxTokens])).toEqual([7, 3, 6, 4]);
  });
});

test("a model with no tokenizer takes ids and refuses text", async () => {
  const api = await startApi({ text: await loadTextModel({ config: {} }) });
  expect((await api.json(COMPLETIONS, { prompt: [1], max_tokens: 2 })).choices[0].text).toBe(" 120 120");
  expect((await jsonOf(await api.post(COMPLETIONS, { prompt: "a" }))).error).toMatchObject({
    code: 400,
    param: "prompt",
  });
});
