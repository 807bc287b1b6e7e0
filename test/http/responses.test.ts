import { expect, test } from "vitest";
import { NOW, WEATHER } from "../text/samples.js";
import { refuseIf, toolTemplate } from "../text/templates.js";
import { eventsOf, FULL_REPLY, startChatApi, typesInTurn } from "./chat-api.js";
import { jsonOf } from "./harness.js";

const RESPONSES = "/v1/responses";
const tools = [WEATHER, NOW].map((tool) => ({ type: "function", ...tool.function })) as never[];
const ASK = { model: "alias", input: "hi", tools };

test("the openai client gets the same items whole and streamed, and can send them back", async () => {
  const api = await startChatApi();
  await api.willSay(FULL_REPLY);
  const whole = await api.client.responses.create(ASK);
  const streamed = await api.client.responses.stream(ASK).finalResponse();
  const promptTokens = api.engine.requests[0].prompt.length;
  for (const response of [whole, streamed]) {
    expect(response).toMatchObject({
      status: "completed",
      store: false,
      output: [
        { type: "reasoning", content: [{ type: "reasoning_text", text: "Hm." }] },
        { type: "message", role: "assistant", content: [{ type: "output_text", text: "Wait." }] },
        { type: "function_call", name: "weather", arguments: '{"city": "Bern"}', status: "completed" },
        { type: "function_call", name: "now", arguments: "{}" },
      ],
      usage: {
        input_tokens: promptTokens,
        output_tokens: api.engine.script.length,
        output_tokens_details: { reasoning_tokens: 4 },
      },
    });
    const result = { type: "function_call_output", call_id: "call_1", output: "Sun" };
    await api.json(RESPONSES, { input: [{ role: "user", content: "hi" }, ...response.output, result] });
    expect(api.lastPrompt()).toBe(`⟨user:hi⟩⟨assistant:${FULL_REPLY}⟩⟨tool:Sun⟩⟨assistant:`);
  }
});

test("events are numbered, and each item is opened, extended and closed in turn", async () => {
  const api = await startChatApi();
  await api.willSay(FULL_REPLY);
  const events = await eventsOf(await api.post(RESPONSES, { ...ASK, stream: true, parallel_tool_calls: false }));
  const item = (...inner: string[]) => ["output_item.added", ...inner, "output_item.done"];
  const part = (name: string) => item("content_part.added", `${name}.delta`, `${name}.done`, "content_part.done");
  const call = item("function_call_arguments.delta", "function_call_arguments.done");
  const order = ["created", "in_progress", ...part("reasoning_text"), ...part("output_text"), ...call, "completed"];
  expect(typesInTurn(events)).toEqual(order.map((name) => `response.${name}`));
  expect(events.map((event) => event.sequence_number)).toEqual([...events.keys()]);
  const { output } = events.at(-1).response;
  const deltas = output.map(({ id }: { id: string }) =>
    events.flatMap((e) => (e.item_id === id && e.delta) || []).join(""),
  );
  expect(deltas).toEqual(["Hm.", "Wait.", '{"city": "Bern"}']);
});

test("instructions and a developer item suit a template that takes one system message", async () => {
  const check = refuseIf("m.role not in ['user', 'assistant', 'tool'] and not loop.first");
  const api = await startChatApi({ chatTemplate: toolTemplate({ check }) });
  const input = [
    { role: "developer", content: [{ type: "input_text", text: "B" }] },
    { role: "user", content: "C" },
  ];
  const response = await api.json(RESPONSES, { instructions: "A", input, max_output_tokens: 2 });
  expect(api.lastPrompt()).toBe("⟨system:A\n\nB⟩⟨user:C⟩⟨assistant:");
  expect(response).toMatchObject({
    status: "incomplete",
    incomplete_details: { reason: "max_output_tokens" },
    output: [{ status: "incomplete", content: [{ text: "xx" }] }],
  });
});

test("a failure before the first token still starts with response.created", async () => {
  const api = await startChatApi();
  api.engine.paused = true;
  const response = await api.post(RESPONSES, { input: "hi", stream: true });
  api.engine.failOldest("no luck");
  expect(await eventsOf(response)).toMatchObject([
    { type: "response.created" },
    { type: "response.in_progress" },
    { type: "response.failed", response: { status: "failed", error: { message: expect.stringContaining("no luck") } } },
  ]);
});

test("what cannot be done is refused by name", async () => {
  const api = await startChatApi();
  const cases: [object, string?][] = [
    [{ previous_response_id: "resp_1" }],
    [{ background: true }],
    [{ truncation: "auto" }],
    [{ include: ["message.output_text.logprobs"] }],
    [{ max_output_tokens: 4096 }],
    [{ tools: [{ type: "web_search" }] }, "tools[0].type"],
    [{ tools: [{ type: "function" }] }, "tools[0].name"],
    [{ input: [{ type: "item_reference", id: "a" }] }, "input[0].type"],
    [{ input: [{ type: "function_call", name: "a", arguments: "" }] }, "input[0].call_id"],
    [{ input: [{ role: "user", content: [{ type: "input_image" }] }] }, "input[0].content[0].type"],
    [{ input: [{ type: "reasoning", summary: [] }] }],
    [{ text: { format: { type: "json_schema" } } }, "text.format.schema"],
  ];
  for (const [fields, param = Object.keys(fields)[0]] of cases) {
    const { error } = await jsonOf(await api.post(RESPONSES, { input: "hi", ...fields }));
    expect(error).toMatchObject({ code: 400, param });
  }
});

test("a refusal lists the values that a field may have", async () => {
  const api = await startChatApi();
  const refusal = await api.post("/v1/responses", { input: "hi", text: { verbosity: "low" } });
  expect((await jsonOf(refusal)).error.message).toBe("text.verbosity must be one of: medium, null.");
});
