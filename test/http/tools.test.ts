import { expect, test } from "vitest";
import { NOW, SAMPLE_CALLS, SAMPLES, WEATHER } from "../text/samples.js";
import { toolTemplate } from "../text/templates.js";
import { FULL_REPLY, hermesCall, startChatApi } from "./chat-api.js";
import { CHAT, HELLO, jsonOf } from "./harness.js";

const tools = [WEATHER, NOW] as never[];
const ASK = { model: "alias", messages: HELLO, tools };

test.each(SAMPLES)("the openai client gets %s's calls, whole and streamed (%#)", async (toolCallParser, sample) => {
  const api = await startChatApi({ toolCallParser });
  await api.willSay(sample);
  const whole = await api.client.chat.completions.create({ ...ASK, n: 2 });
  const streamed = await api.client.chat.completions.stream({ ...ASK, n: 2 }).finalChatCompletion();
  const ids = new Set<string>();
  for (const { message, finish_reason } of [...whole.choices, ...streamed.choices]) {
    expect([message.content, finish_reason]).toEqual([null, "tool_calls"]);
    const calls = message.tool_calls?.map((call) => {
      ids.add(call.id);
      expect(call.id).toMatch(toolCallParser === "mistral" ? /^[a-z\d]{9}$/ : /^call_\w+$/);
      return call.type === "function" && { name: call.function.name, arguments: JSON.parse(call.function.arguments) };
    });
    expect(calls).toEqual(SAMPLE_CALLS);
  }
  expect(ids.size).toBe(8);
});

test("a call's first delta names it, and the rest carry only its arguments", async () => {
  const api = await startChatApi();
  await api.willSay(hermesCall("now", "{}"));
  const deltas = (await api.stream(CHAT, ASK)).flatMap((chunk) => chunk.choices[0].delta.tool_calls ?? []);
  expect(deltas).toEqual([
    { index: 0, id: expect.any(String), type: "function", function: { name: "now", arguments: "" } },
    { index: 0, function: { arguments: "{" } },
    { index: 0, function: { arguments: "}" } },
  ]);
});

test.each([
  [{ max_tokens: 46 }, "length"],
  [{ stop: "rn" }, "stop"],
])("a call that %j cuts short is not reported as made", async (limit, reason) => {
  const api = await startChatApi();
  await api.willSay(hermesCall("weather", '{"city": "Bern"}'));
  const [{ message, finish_reason }] = (await api.json(CHAT, { ...ASK, ...limit })).choices;
  expect([finish_reason, message.tool_calls[0].function.arguments]).toEqual([reason, '{"city": "Be']);
});

test.each([
  ["hermes", '<tool_call>{"name": "weather", "argum', ""],
  ["hermes", '<tool_call>{"name": "now"}', "{}"],
  ["mistral", "[TOOL_CALLS]weather[ARGS]", ""],
  ["qwen3_coder", "<tool_call>\n<function=weather>\n<param", ""],
  ["qwen3_coder", "<tool_call>\n<function=weather>\n<parameter=city>\nBern\n</parameter>\n", '{"city": "Bern"'],
  ["qwen3_coder", "<tool_call>\n<function=now>\n</function>\n", "{}"],
] as const)("%s's call, cut off after %j, has the arguments %j", async (toolCallParser, written, json) => {
  const api = await startChatApi({ toolCallParser });
  await api.willSay(written);
  const [{ message }] = (await api.json(CHAT, { ...ASK, max_tokens: api.engine.script.length - 1 })).choices;
  expect(message.tool_calls[0].function.arguments).toBe(json);
});

test("with tool_choice none, the tools are in the prompt as they were written, and nothing is a call", async () => {
  const api = await startChatApi();
  await api.willSay(hermesCall("now", "{}"));
  const written = '[{"type": "function", "function": {"name": "now", "parameters": {"9": 1.0, "1": 1e-07}}}]';
  const reply = await api.json(
    CHAT,
    `{"messages": ${JSON.stringify(HELLO)}, "tools": ${written}, "tool_choice": "none"}`,
  );
  expect(api.lastPrompt()).toBe(`⟨tools\n${written}⟩⟨user:hi⟩⟨assistant:`);
  expect(reply.choices[0].message).toEqual({ role: "assistant", content: hermesCall("now", "{}"), refusal: null });
});

test("a reply goes back into the prompt as the model wrote it", async () => {
  const api = await startChatApi();
  await api.willSay(FULL_REPLY);
  const { message } = (await api.json(CHAT, ASK)).choices[0];
  const result = { role: "tool", tool_call_id: message.tool_calls[0].id, content: [{ type: "text", text: "Sun" }] };
  await api.json(CHAT, { messages: [...HELLO, message, result] });
  expect(api.lastPrompt()).toBe(`⟨user:hi⟩⟨assistant:${FULL_REPLY}⟩⟨tool:Sun⟩⟨assistant:`);
});

test("calls that no parser reads are refused rather than returned as text", async () => {
  const api = await startChatApi({ chatTemplate: "{{ tools }}{{ messages }}" });
  expect((await jsonOf(await api.post(CHAT, ASK))).error).toMatchObject({
    param: "tool_choice",
    message: expect.stringContaining("--tool-call-parser"),
  });
});

async function streamedSplit(api: Awaited<ReturnType<typeof startChatApi>>, fields: object) {
  const deltas = (await api.stream(CHAT, { messages: HELLO, ...fields })).map((chunk) => chunk.choices[0].delta);
  return ["reasoning", "reasoning_content", "content"].map((key) => deltas.map((delta) => delta[key] ?? "").join(""));
}

test("a stop string that holds text back does not move the end of the reasoning", async () => {
  const api = await startChatApi();
  await api.willSay("<think>I wonder.</think>It is so.");
  for (const stop of [undefined, "wonder.</think>It is not at all"]) {
    expect(await streamedSplit(api, { stop })).toEqual(["I wonder.", "I wonder.", "It is so."]);
  }
  expect(await streamedSplit(api, { include_reasoning: false })).toEqual(["", "", "It is so."]);
});

test.each([
  ["<think>\n", {}, "Hm.\n</think>\n\nYes", "Hm.", "Yes"],
  ["<think></think>\n", {}, "<think>Yes", "", "<think>Yes"],
  ["", {}, "Yes", "", "Yes"],
  ["<think>{% if enable_thinking is false %}</think>{% endif %}", { reasoning_effort: "none" }, "Yes", "", "Yes"],
  ...[
    ["<think>So", " far.</think>Yes", " far.", "Yes"],
    ["It is", " so.", "", " so."],
  ].map(([content, ...rest]) => [
    "<think>",
    { messages: [...HELLO, { role: "assistant", content }], continue_final_message: true },
    ...rest,
  ]),
] as [string, object, string, string, string][])(
  "after a prompt that ends in %j, with %j, %j is split rightly",
  async (opening, fields, reply, reasoning, content) => {
    const api = await startChatApi({ chatTemplate: toolTemplate({ opening }) });
    await api.willSay(reply);
    expect(await streamedSplit(api, fields)).toEqual([reasoning, reasoning, content]);
    const { message } = (await api.json(CHAT, { messages: HELLO, ...fields })).choices[0];
    expect([message.reasoning ?? "", message.reasoning_content ?? "", message.content]).toEqual([
      reasoning,
      reasoning,
      content,
    ]);
  },
);

test("with no reasoning parser, thinking stays in the content", async () => {
  const api = await startChatApi({ reasoningParser: "none" });
  await api.willSay("<think>Hm.</think>Yes");
  expect(await streamedSplit(api, {})).toEqual(["", "", "<think>Hm.</think>Yes"]);
});

test("/tokenizer_info gives the special tokens and the template", async () => {
  const api = await startChatApi();
  expect(await jsonOf(await api.get("/tokenizer_info"))).toEqual({
    bos_token: null,
    eos_token: "<|im_end|>",
    pad_token: null,
    chat_template: toolTemplate(),
  });
});
