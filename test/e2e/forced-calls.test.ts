/** A random model, which does only what the grammar and the biases make it do. */

import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { afterAll, beforeAll, expect, test } from "vitest";
import { TEST_EOS_TOKEN } from "../support/checkpoint-tokenizer.js";
import { type Server, startServer } from "../support/server.js";
import { MARKED_VOCABULARY_SIZE, markedTokenizer, markerId, toolTemplate } from "../text/templates.js";
import { ON_CPU, writeQuickModel } from "./helpers.js";

const parameters = {
  type: "object",
  properties: { on: { type: "boolean" } },
  required: ["on"],
  additionalProperties: false,
};
const toolNamed = (name: string, rest = {}) => ({ type: "function", function: { name, parameters, ...rest } });
const callOf = (name: unknown) => ({
  function: { name, arguments: expect.stringMatching(/^\{\s*"on":\s*(true|false)\s*\}$/) },
});
const BOOLEAN = { type: "json_schema", json_schema: { name: "x", schema: { type: "boolean" } } };
const [OPEN, CLOSE, CALLS] = ["<think>", "</think>", "[TOOL_CALLS]"].map(markerId);

let server: Server;
beforeAll(async () => {
  const config = { hidden_size: 64, intermediate_size: 64, num_hidden_layers: 1, vocab_size: MARKED_VOCABULARY_SIZE };
  const folder = await writeQuickModel({ config });
  writeFileSync(join(folder, "tokenizer.json"), JSON.stringify(markedTokenizer()));
  const template = toolTemplate({ opening: "{% if opened %}<think>{% endif %}" });
  const flags = ["--enable-auto-tool-choice", "--tool-call-parser", "mistral", "--reasoning-parser", "qwen3"];
  server = await startServer([folder, "--chat-template", template, ...flags, ...ON_CPU]);
});
afterAll(() => server.stop());

async function ask(fields: object) {
  const body = {
    messages: [{ role: "user", content: "hi" }],
    tools: [toolNamed("a"), toolNamed("b")],
    seed: 1,
    ...fields,
  };
  const reply = await server.post("/v1/chat/completions", { max_tokens: 300, return_token_ids: true, ...body });
  return JSON.parse(await reply.text());
}

test("required calls are drawn with the family's own special tokens", async () => {
  const [choice] = (
    await ask({ tool_choice: "required", logit_bias: { [OPEN]: -100, 60: -100, [TEST_EOS_TOKEN]: 100 } })
  ).choices;
  expect(choice).toMatchObject({
    finish_reason: "tool_calls",
    message: { content: null, tool_calls: [callOf(expect.stringMatching(/^[ab]$/))] },
  });
  expect(choice.token_ids).toEqual(expect.arrayContaining([CALLS, markerId("[ARGS]")]));
});

test.each([
  ["the prompt", { chat_template_kwargs: { opened: true } }, {}],
  ["the model", { frequency_penalty: 2 }, { [OPEN]: 12 }],
])("reasoning that %s opens is free, and the grammar holds after it", async (_who, fields, bias) => {
  const thinking = { ...fields, n: 4, logit_bias: { ...bias, [CLOSE]: 3, [TEST_EOS_TOKEN]: 100 } };
  const named = await ask({ ...thinking, tool_choice: { type: "function", function: { name: "b" } } });
  const answered = await ask({ ...thinking, tools: [], response_format: BOOLEAN });
  for (const { message } of named.choices) expect(message).toMatchObject({ content: null, tool_calls: [callOf("b")] });
  for (const { message } of answered.choices) expect(message.content).toMatch(/^(true|false)$/);
  for (const { choices } of [named, answered]) {
    expect(choices).toContainEqual(
      expect.objectContaining({ message: expect.objectContaining({ reasoning: expect.any(String) }) }),
    );
  }
});

test("with a response format, the reply is either calls or that format", async () => {
  const lean = (bias: number) => ({
    response_format: BOOLEAN,
    logit_bias: { [CALLS]: bias, [OPEN]: -100, 60: -100 },
    parallel_tool_calls: false,
    tools: [toolNamed("a", { strict: true })],
  });
  expect((await ask(lean(100))).choices[0].message).toMatchObject({ content: null, tool_calls: [callOf("a")] });
  expect((await ask(lean(-100))).choices[0].message.content).toMatch(/^(true|false)$/);
});

test("a strict tool's arguments are enforced when the model chooses to call it", async () => {
  const fields = { tools: [toolNamed("a", { strict: true })], parallel_tool_calls: false, n: 4 };
  const { choices } = await ask({ ...fields, logit_bias: { [CALLS]: 3, [OPEN]: -100, [TEST_EOS_TOKEN]: -100 } });
  for (const { message } of choices) expect(message.tool_calls).toMatchObject([callOf("a")]);
  expect(choices.some(({ message }: { message: { content: unknown } }) => message.content)).toBe(true);
  const [silent] = (await ask({ ...fields, logit_bias: { [TEST_EOS_TOKEN]: 100 } })).choices;
  expect(silent).toMatchObject({ finish_reason: "stop", message: { content: "" } });
});

test("a schema that cannot be enforced is refused under its tool's field", async () => {
  const tools = [toolNamed("a"), toolNamed("b", { parameters: { properties: { x: { type: "strng" } } } })];
  expect((await ask({ tools, tool_choice: "required" })).error).toMatchObject({
    code: 400,
    param: "tools[1].function.parameters",
  });
});
