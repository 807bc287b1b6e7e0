/** The official clients against the default model, which is too small to call a tool unless a grammar makes it. */

import Anthropic from "@anthropic-ai/sdk";
import { zodOutputFormat } from "@anthropic-ai/sdk/helpers/zod";
import { zodFunction, zodResponseFormat, zodResponsesFunction, zodTextFormat } from "openai/helpers/zod";
import { afterAll, beforeAll, expect, test } from "vitest";
import { z } from "zod";
import { type Server, startServer } from "../support/server.js";

const Lookup = z.object({ city: z.enum(["Paris", "Rome"]), metric: z.boolean() });
const Capital = z.object({ capital: z.string().max(20), inEurope: z.boolean() });
const DESCRIPTION = { name: "temperature", description: "The temperature in a city", parameters: Lookup };
const QUESTION = { role: "user" as const, content: "What is the temperature in Paris?" };
const CAPITAL_QUESTION = { role: "user" as const, content: "What is the capital of France?" };
const RESULT = "It is 23 degrees in Paris.";

let server: Server;
let anthropic: Anthropic;
let settings: { model: string; temperature: number };

beforeAll(async () => {
  server = await startServer([]);
  anthropic = new Anthropic({ baseURL: server.url, apiKey: "unused", maxRetries: 0 });
  settings = { model: (await server.client.models.list()).data[0].id, temperature: 0 };
});
afterAll(() => server.stop());

test("chat completions: a streamed tool loop", async () => {
  const { completions } = server.client.chat;
  const ask = { ...settings, tools: [zodFunction(DESCRIPTION)], max_tokens: 80, parallel_tool_calls: false };
  const forced = { ...ask, messages: [QUESTION], tool_choice: "required" as const };
  const [{ message, finish_reason }] = (await completions.stream(forced).finalChatCompletion()).choices;
  const [call] = message.tool_calls ?? [];
  expect([finish_reason, call.function.name]).toEqual(["tool_calls", "temperature"]);
  expect(Lookup.parse(call.function.parsed_arguments).city).toBe("Paris");

  const tool_choice = { type: "function" as const, function: { name: "temperature" } };
  const [named] = (await completions.parse({ ...forced, tool_choice })).choices;
  expect([named.finish_reason, named.message.tool_calls?.[0].function]).toEqual(["stop", call.function]);

  const messages = [QUESTION, message, { role: "tool" as const, tool_call_id: call.id, content: RESULT }];
  expect(await completions.stream({ ...ask, messages, tool_choice: "none" }).finalContent()).toContain("23");
});

test("chat completions: an answer parsed by zod", async () => {
  const response_format = zodResponseFormat(Capital, "capital");
  const reply = await server.client.chat.completions.parse({
    ...settings,
    messages: [CAPITAL_QUESTION],
    response_format,
  });
  expect(reply.choices[0].message.parsed?.capital).toBe("Paris");
});

test("responses: a streamed tool loop", async () => {
  const { responses } = server.client;
  const ask = { ...settings, tools: [zodResponsesFunction(DESCRIPTION)], max_output_tokens: 80 };
  const tool_choice = { type: "function" as const, name: "temperature" };
  const [call] = (await responses.stream({ ...ask, input: [QUESTION], tool_choice }).finalResponse()).output;
  if (call.type !== "function_call") return expect.fail(call.type);
  expect(Lookup.parse(call.parsed_arguments).city).toBe("Paris");

  const input = [QUESTION, call, { type: "function_call_output" as const, call_id: call.call_id, output: RESULT }];
  let text = "";
  for await (const event of responses.stream({ ...ask, input, tool_choice: "none" })) {
    if (event.type === "response.output_text.delta") text += event.delta;
  }
  expect(text).toContain("23");
});

test("responses: an answer parsed by zod", async () => {
  const text = { format: zodTextFormat(Capital, "capital") };
  const reply = await server.client.responses.parse({ ...settings, input: [CAPITAL_QUESTION], text });
  expect(reply.output_parsed?.capital).toBe("Paris");
});

test("messages: a streamed tool loop, and its count of tokens", async () => {
  const { name, description } = DESCRIPTION;
  const tools = [{ name, description, input_schema: z.toJSONSchema(Lookup) as Anthropic.Tool.InputSchema }];
  const ask = { ...settings, tools, max_tokens: 80 };
  const tool_choice = { type: "any" as const, disable_parallel_tool_use: true };
  const first = await anthropic.messages.stream({ ...ask, messages: [QUESTION], tool_choice }).finalMessage();
  const [call] = first.content;
  if (call.type !== "tool_use") return expect.fail(call.type);
  expect([first.stop_reason, Lookup.parse(call.input).city]).toEqual(["tool_use", "Paris"]);
  const counted = await anthropic.messages.countTokens({ model: settings.model, tools, messages: [QUESTION] });
  expect(counted.input_tokens).toBe(first.usage.input_tokens + Number(first.usage.cache_read_input_tokens));

  const messages: Anthropic.MessageParam[] = [
    QUESTION,
    { role: "assistant", content: first.content },
    { role: "user", content: [{ type: "tool_result", tool_use_id: call.id, content: RESULT }] },
  ];
  expect(await anthropic.messages.stream({ ...ask, messages, tool_choice: { type: "none" } }).finalText()).toContain(
    "23",
  );
});

test("messages: an answer parsed by zod", async () => {
  const output_config = { format: zodOutputFormat(Capital) };
  const reply = await anthropic.messages.parse({
    ...settings,
    messages: [CAPITAL_QUESTION],
    max_tokens: 80,
    output_config,
  });
  expect(reply.parsed_output?.capital).toBe("Paris");
});

test("a request like fmperf's gets usage on every chunk, and the same text under load as alone", async () => {
  const run = async (prompt: number[]) => {
    const response = await server.post("/v1/completions", {
      ...settings,
      prompt,
      ignore_eos: true,
      max_tokens: 24,
      seed: 42,
      top_k: -1,
      top_p: 1,
      stream: true,
      stream_options: { include_usage: true, continuous_usage_stats: true },
    });
    const lines = (await response.text()).split("\n").filter(Boolean);
    expect(lines.pop()).toBe("data: [DONE]");
    const chunks = lines.map((line) => JSON.parse(line.slice("data: ".length)));
    expect(chunks.pop()).toMatchObject({ choices: [], usage: { prompt_tokens: prompt.length, completion_tokens: 24 } });
    for (const chunk of chunks) {
      expect(chunk).toMatchObject({
        choices: [{ stop_reason: null }],
        usage: { completion_tokens: expect.any(Number) },
      });
    }
    return chunks.map(({ choices }) => choices[0].text).join("");
  };
  const prompts = [5, 9, 17, 33].map((length) => Array.from({ length }, (_, index) => 1000 + 37 * index));
  const alone = await run(prompts[0]);
  expect(alone).not.toBe("");
  expect((await Promise.all(prompts.map(run)))[0]).toBe(alone);
});
