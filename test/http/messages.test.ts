import { expect, test } from "vitest";
import { WEATHER } from "../text/samples.js";
import { refuseIf, toolTemplate } from "../text/templates.js";
import { eventsOf, FULL_REPLY, startChatApi, typesInTurn } from "./chat-api.js";
import { HELLO, jsonOf } from "./harness.js";

const MESSAGES = "/v1/messages";
const { name, description, parameters } = WEATHER.function;
const tools = [{ name, description, input_schema: parameters }] as never[];
const ASK = { model: "alias", max_tokens: 500, messages: HELLO };

test("Anthropic's client gets the same blocks whole and streamed, and can send them back", async () => {
  const api = await startChatApi();
  await api.willSay(FULL_REPLY);
  const whole = await api.anthropic.messages.create({ ...ASK, tools });
  const streamed = await api.anthropic.messages.stream({ ...ASK, tools }).finalMessage();
  expect(api.lastPrompt()).toContain('[{"type": "function", "function": {"name": "weather", "description": "The');
  const promptTokens = api.engine.requests[0].prompt.length;
  const counted = await api.anthropic.messages.countTokens({ model: "alias", messages: HELLO, tools });
  expect(counted).toEqual({ input_tokens: promptTokens });
  for (const { content, stop_reason, usage } of [whole, streamed]) {
    expect(content).toMatchObject([
      { type: "thinking", thinking: "Hm." },
      { type: "text", text: "Wait." },
      { type: "tool_use", name: "weather", input: { city: "Bern" } },
      { type: "tool_use", name: "now", input: {} },
    ]);
    expect([stop_reason, usage.output_tokens]).toEqual(["tool_use", api.engine.script.length]);
    expect(usage.input_tokens + Number(usage.cache_read_input_tokens)).toBe(promptTokens);
    const results = [
      { type: "tool_result", tool_use_id: "1", content: [{ type: "text", text: "Sun" }] },
      { type: "tool_result", tool_use_id: "2", content: "No clock", is_error: true },
      { type: "text", text: "So?" },
    ];
    await api.json(MESSAGES, {
      ...ASK,
      messages: [...HELLO, { role: "assistant", content }, { role: "user", content: results }],
    });
    expect(api.lastPrompt()).toBe(
      `⟨user:hi⟩⟨assistant:${FULL_REPLY}⟩⟨tool:Sun⟩⟨tool:Error: No clock⟩⟨user:So?⟩⟨assistant:`,
    );
  }
});

test("a stream opens, extends and closes each block, and says why it stopped", async () => {
  const api = await startChatApi();
  await api.willSay("<think>Hm.</think>red green");
  const events = await eventsOf(await api.post(MESSAGES, { ...ASK, stream: true, stop_sequences: ["een"] }));
  const block = ["content_block_start", "content_block_delta", "content_block_stop"];
  expect(typesInTurn(events)).toEqual(["message_start", ...block, ...block, "message_delta", "message_stop"]);
  expect(events.map((event) => event.delta?.text ?? "").join("")).toBe("red gr");
  expect(events.at(-2).delta).toEqual({ stop_reason: "stop_sequence", stop_sequence: "een" });
  expect((await api.json(MESSAGES, ASK)).stop_reason).toBe("end_turn");
  expect((await api.json(MESSAGES, { ...ASK, max_tokens: 1 })).stop_reason).toBe("max_tokens");
});

test("a system turn among the messages suits the template, and a last assistant turn is continued", async () => {
  const api = await startChatApi({
    chatTemplate: toolTemplate({ check: refuseIf("m.role == 'system' and not loop.first") }),
  });
  const messages = ["user", "system", "user", "assistant"].map((role, index) => ({ role, content: `${index}` }));
  await api.json(MESSAGES, { ...ASK, system: [{ type: "text", text: "S", cache_control: {} }], messages });
  expect(api.lastPrompt()).toBe("⟨system:S⟩⟨user:0\n\n1\n\n2⟩⟨assistant:3");
});

test("thinking is turned on and off through the template", async () => {
  const api = await startChatApi({ chatTemplate: "{{ enable_thinking }}" });
  for (const [thinking, shown] of [
    [{ type: "enabled", budget_tokens: 1024 }, "True"],
    [{ type: "disabled" }, "False"],
    [null, ""],
  ]) {
    const { input_tokens } = await api.json(`${MESSAGES}/count_tokens`, { messages: HELLO, thinking });
    expect(input_tokens).toBe(String(shown).length);
  }
});

test("errors have Anthropic's shape, in a stream too", async () => {
  const api = await startChatApi({}, { apiKeys: ["key"] });
  const key = { "x-api-key": "key" };
  const user = (block: object) => ({ ...ASK, messages: [{ role: "user", content: [block] }] });
  const image = { type: "image", source: {} };
  const cases: [unknown, object, string, RegExp][] = [
    [ASK, {}, "authentication_error", /API key/],
    [{ ...ASK, model: "other" }, key, "not_found_error", /other/],
    ["{", key, "invalid_request_error", /not valid JSON/],
    [{ messages: HELLO }, key, "invalid_request_error", /^max_tokens/],
    [user(image), key, "invalid_request_error", /content\[0\].type.*images/],
    [user({ type: "tool_result", tool_use_id: "1", content: [image] }), key, "invalid_request_error", /images/],
    [user({ type: "tool_use" }), key, "invalid_request_error", /role user/],
    [{ ...ASK, tools: [{ type: "bash_20250124", name: "bash" }] }, key, "invalid_request_error", /^tools\[0\].type/],
  ];
  for (const [body, headers, type, message] of cases) {
    const error = { type, message: expect.stringMatching(message) };
    expect(await jsonOf(await api.post(MESSAGES, body, headers))).toEqual({ type: "error", error });
  }
  api.engine.paused = true;
  const response = await api.post(MESSAGES, { ...ASK, stream: true }, key);
  api.engine.failOldest("no luck");
  expect(await eventsOf(response)).toMatchObject([{ type: "error", error: { type: "api_error" } }]);
});
