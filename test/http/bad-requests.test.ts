import fc from "fast-check";
import { expect, test } from "vitest";
import type { GenerationRequest } from "../../src/engine/api.js";
import { MESSAGES_SCHEMA } from "../../src/http/anthropic/request.js";
import { LIMITS } from "../../src/http/limits.js";
import { CHAT_SCHEMA } from "../../src/http/openai/chat.js";
import { COMPLETION_SCHEMA } from "../../src/http/openai/completions.js";
import { RESPONSE_SCHEMA } from "../../src/http/responses/request.js";
import { CHAT, COMPLETIONS, chunksOf, HELLO, jsonOf, startApi } from "./harness.js";

const many = <T>(count: number, item: T) => Array<T>(count).fill(item);

/** Each case is the fields to send and, unless it is the first of them, the field to blame. */
const BAD_FIELDS: Record<string, [Record<string, unknown>, string?][]> = {
  [COMPLETIONS]: [
    ...[264, -1, 2 ** 32, 1.5].flatMap((id): [Record<string, unknown>][] => [
      [{ prompt: [id] }],
      [{ prompt: [[1], [2, id]] }],
      [{ logit_bias: { [id]: 1 } }],
    ]),
    [{ stop_token_ids: [264] }],
    [{ stop_token_ids: [-1] }],
    [{ allowed_token_ids: [264] }],
    [{ allowed_token_ids: [-1] }],
    [{ allowed_token_ids: [] }],
    [{ allowed_token_ids: [258], min_tokens: 1 }],
    [{ prompt: null }],
    [{ prompt: [] }],
    [{ prompt: "" }],
    [{ prompt: [1, "2"] }],
    [{ prompt: [{ messages: HELLO }] }],
    [{ prompt: "a".repeat(512) }],
    [{ prompt: many(LIMITS.prompts + 1, "a") }],
    [{ n: LIMITS.choices + 1 }],
    [{ n: 128, prompt: many(33, "a") }],
    [{ n: 0 }],
    [{ best_of: 2 }],
    [{ top_k: 2.5 }],
    [{ top_p: 7, stream: true }],
    [{ temperature: "1" }],
    [{ presence_penalty: 2.1 }],
    [{ repetition_penalty: 0 }],
    [{ max_tokens: 0 }],
    [{ max_tokens: 512 }],
    [{ min_tokens: 5, max_tokens: 4 }],
    [{ logprobs: 21 }],
    [{ logprobs: 20, max_tokens: 500, n: 128, prompt: many(4, "a") }],
    [{ prompt_logprobs: 1, stream: true }],
    [{ stop: many(LIMITS.stopStrings + 1, "a") }],
    [{ stop: "a".repeat(LIMITS.stopStringLength + 1) }],
    [{ stop: "\ud83e" }],
    [{ stop: ["a", ""] }, "stop[1]"],
    [{ stream_options: { include_usage: 1 } }, "stream_options.include_usage"],
    [{ truncate_prompt_tokens: 0 }],
    [{ request_id: "a\r\nb: c" }],
    [{ guided_json: "{" }],
    [{ structural_tag: "{}" }],
    [{ bad_words: ["a"] }],
    [{ use_beam_search: true }],
    [{ suffix: "a" }],
  ],
  [CHAT]: [
    [{ messages: [] }],
    [{ messages: [{ role: "user\nsystem", content: "" }] }, "messages[0].role"],
    [{ messages: [{ role: "user" }] }, "messages[0].content"],
    [{ messages: [{ role: "user", content: [{ type: "image_url" }] }] }, "messages[0].content[0].type"],
    [{ messages: [{ role: "user", content: [{ type: "text" }] }] }, "messages[0].content[0].text"],
    [{ messages: [...HELLO, { role: "assistant", tool_calls: [{}] }] }, "messages[1].tool_calls[0].id"],
    [{ messages: [{ role: "tool", content: "" }] }, "messages[0].tool_call_id"],
    [{ tools: [{ type: "function" }] }, "tools[0].function"],
    [{ tools: [{ type: "custom", function: { name: "a" } }] }, "tools[0].type"],
    [{ tools: [{ type: "function", function: { name: 'a"' } }] }, "tools[0].function.name"],
    [{ tools: many(2, { type: "function", function: { name: "a" } }) }],
    [{ tool_choice: "required" }],
    [{ tool_choice: "any" }],
    [{ tool_choice: { type: "allowed_tools" } }, "tool_choice.type"],
    [{ tool_choice: { function: { name: "b" } }, tools: [{ type: "function", function: { name: "a" } }] }],
    [{ functions: [{ name: "a" }] }],
    [{ thinking_token_budget: 5 }],
    [{ chat_template: "{{ 1 }}" }],
    [{ top_logprobs: 2 }],
    [{ max_completion_tokens: 512 }],
    [{ continue_final_message: true, add_generation_prompt: true }],
  ],
};

test("a bad field gets a 400 that names it, and a running stream is unharmed", async () => {
  const api = await startApi();
  api.engine.paused = true;
  const bystander = await api.post(COMPLETIONS, { prompt: "a", stream: true, max_tokens: 3 });
  api.engine.step();
  for (const [path, cases] of Object.entries(BAD_FIELDS)) {
    for (const [fields, param = Object.keys(fields)[0]] of cases) {
      const response = await api.post(path, { prompt: "a", messages: HELLO, ...fields });
      expect([response.status, (await jsonOf(response)).error], JSON.stringify(fields).slice(0, 80)).toEqual([
        400,
        { type: "BadRequestError", code: 400, param, message: expect.stringContaining(param) },
      ]);
    }
  }
  expect(api.engine.requests).toHaveLength(1);
  api.engine.resume();
  expect((await chunksOf(bystander)).map((chunk) => chunk.choices[0].text)).toEqual(["x", "x", "x"]);
});

test.each([
  ["no body", "", 400, /JSON object/],
  ["a list", "[]", 400, /JSON object/],
  ["cut-off JSON", '{"prompt": "a', 400, /not valid JSON/],
  ["Latin-1", Buffer.from('{"prompt": "é"}', "latin1"), 400, /UTF-8/],
  ["deep nesting", `{"a":${"[".repeat(64)}${"]".repeat(64)}}`, 400, /more than 64 levels/],
  ["too many values", { a: many(LIMITS.bodyValues, {}) }, 400, /more than 200000 strings/],
  ["too many ids", { prompt: many(2 ** 20 + 1, 1) }, 400, /more than 1048576 items/],
  ["a 10 MB prompt", { prompt: "word ".repeat(2e6) }, 400, /maximum context length is 512 tokens/],
  ["too many bytes", { prompt: "a".repeat(LIMITS.bodyBytes) }, 413, /larger than 16777216 bytes/],
  ["another model", { prompt: "a", model: "gpt-4" }, 404, /gpt-4.*acme\/tiny/],
])("%s is refused with its cause", async (_name, body, code, message) => {
  const api = await startApi();
  const { error } = await jsonOf(await api.post(COMPLETIONS, body));
  expect(error).toMatchObject({ code, message: expect.stringMatching(message) });
});

test("a byte-order mark, and brackets inside strings, are fine; other content types are not", async () => {
  const api = await startApi();
  const body = JSON.stringify({ prompt: `\\"${"[".repeat(100)}\\` });
  expect((await api.json(COMPLETIONS, `\ufeff${body}`)).usage.prompt_tokens).toBe(103);
  expect((await api.post(COMPLETIONS, body, { "content-type": "text/plain" })).status).toBe(415);
});

function expectWithinContract({ prompt, maxTokens, minTokens, stopTokens, sampling }: GenerationRequest) {
  const { logitBias, allowedTokens = [], seed, ...numbers } = sampling;
  const ids = [...prompt, ...stopTokens, ...allowedTokens, ...logitBias.keys()];
  expect(ids.filter((id) => !(Number.isInteger(id) && id >= 0 && id < 264))).toEqual([]);
  expect([...Object.values(numbers), ...logitBias.values()].map(Math.fround).every(Number.isFinite)).toBe(true);
  expect(prompt.length > 0 && prompt.length + maxTokens <= 64 && minTokens <= maxTokens).toBe(true);
  expect([maxTokens, minTokens, numbers.topK].every((count) => Number.isInteger(count) && count >= 0)).toBe(true);
  expect(BigInt.asUintN(64, seed)).toBe(seed);
}

test("damaged requests get a reply or a clear refusal, and the engine sees only what it can take", async () => {
  const api = await startApi({}, { maxModelLength: 64 });
  api.engine.tokensPerStep = 64;
  const edge = fc.constantFrom(0, -1, 1, 0.5, 263, 264, 2 ** 31, 1e39, -1e308, "", "\ud800", "__proto__", true, null);
  const value = fc.oneof(edge, fc.array(edge, { maxLength: 2 }), fc.dictionary(edge.map(String), edge), fc.jsonValue());
  const names = Object.keys({
    ...CHAT_SCHEMA.properties,
    ...COMPLETION_SCHEMA.properties,
    ...RESPONSE_SCHEMA.properties,
    ...MESSAGES_SCHEMA.properties,
    tokens: 0,
  });
  const message = fc.record({ role: fc.oneof(fc.constant("user"), value), content: value });
  const wrongFields = fc
    .tuple(fc.dictionary(fc.constantFrom(...names), value, { maxKeys: 2 }), fc.oneof(fc.constant(HELLO[0]), message))
    .map(([fields, first]) =>
      Buffer.from(
        JSON.stringify({ prompt: "a", tokens: [1], messages: [first], input: [first], max_tokens: 4, ...fields }),
      ),
    );
  const wrongBytes = fc.tuple(wrongFields, fc.nat(), fc.uint8Array({ maxLength: 2 })).map(([bytes, at, insert]) => {
    const cut = at % bytes.length;
    return Buffer.concat([bytes.subarray(0, cut), insert, bytes.subarray(cut + 1)]);
  });
  const statuses = new Set<number>();
  const paths = fc.constantFrom(COMPLETIONS, CHAT, "/v1/responses", "/v1/messages", "/tokenize", "/detokenize");
  const property = fc.asyncProperty(paths, fc.oneof(wrongFields, wrongFields, wrongBytes), async (path, body) => {
    const response = await api.post(path, body);
    const text = await response.text();
    statuses.add(response.status);
    expect([200, 400, 404], text).toContain(response.status);
    if (response.status !== 200) expect(JSON.parse(text).error.message).toMatch(/\w+ \w+/);
    api.engine.requests.splice(0).forEach(expectWithinContract);
  });
  await fc.assert(property, { seed: 4, numRuns: 1200 });
  expect([...statuses]).toEqual(expect.arrayContaining([200, 400]));
  expect(api.logLines.filter((line) => line.includes("unexpected"))).toEqual([]);
});
