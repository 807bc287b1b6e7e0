import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { type CallRules, ReplyParser, type ReplyRules } from "../../src/text/reply/parser.js";
import { appendPart, type Part, textOf } from "../../src/text/reply/parts.js";
import { type ToolParserName, toolFormatNamed } from "../../src/text/tools/formats.js";
import { NOW, SAMPLE_CALLS, SAMPLES, WEATHER } from "./samples.js";

const THINK = { start: "<think>", end: "</think>", open: false };

const rulesFor = (name: ToolParserName, calls: Partial<CallRules> = {}): ReplyRules => ({
  reasoning: THINK,
  calls: {
    format: toolFormatNamed(name, () => false),
    tools: [WEATHER, NOW],
    parallel: true,
    enforced: false,
    exclusive: false,
    ...calls,
  },
});

/** Each part is its kind, or its call's name, and its text. */
function parsePieces(rules: ReplyRules, pieces: string[]) {
  const parser = new ReplyParser(rules);
  const parts: Part[] = [];
  const collect = () => {
    for (const part of parser.take()) appendPart(parts, part);
  };
  for (const piece of pieces) {
    parser.push(piece);
    collect();
  }
  parser.end();
  collect();
  return parts.map(({ kind, call, text }) => [call?.name ?? kind, text]);
}

/** Also checks that cutting the text at any one position, or at all of them, changes nothing. */
function parse(rules: ReplyRules, text: string) {
  const whole = parsePieces(rules, [text]);
  const characters = [...text];
  const cuttings = characters.map((_, at) => [characters.slice(0, at).join(""), characters.slice(at).join("")]);
  const results = new Set([characters, ...cuttings].map((pieces) => JSON.stringify(parsePieces(rules, pieces))));
  expect([...results], text).toEqual([JSON.stringify(whole)]);
  return whole;
}

describe.each(SAMPLES)("%s (%#)", (name, sample) => {
  test("gives reasoning, text and both calls, however it is cut", () => {
    const [reasoning, text, ...calls] = parse(
      rulesFor(name),
      `<think>\nIs a < b?\n</think>\n\nOne moment.\n${sample}\n`,
    );
    expect([reasoning, text]).toEqual([
      ["reasoning", "Is a < b?"],
      ["text", "One moment."],
    ]);
    expect(calls.map(([name, json]) => ({ name, arguments: JSON.parse(json) }))).toEqual(SAMPLE_CALLS);
  });

  test("gives only the first call when calls may not be parallel", () => {
    expect(parse(rulesFor(name, { parallel: false }), sample).map(([name]) => name)).toEqual(["weather"]);
  });

  test("reads the same however it is cut when it is damaged or ends early", () => {
    const characters = [...`<think>a</think> ${sample}`];
    const place = fc.nat(characters.length);
    const slip = fc.constantFrom("", " ", "\n", ...'"\\{}[]<>,;', sample.slice(0, 14), "null");
    const damaged = fc.tuple(fc.array(fc.tuple(place, fc.nat(6), slip), { maxLength: 3 }), place, fc.boolean());
    const property = fc.property(damaged, ([slips, end, enforced]) => {
      const changed = [...characters];
      for (const [at, length, insert] of slips) changed.splice(at, length, insert);
      parse(rulesFor(name, { enforced, exclusive: enforced }), changed.slice(0, end).join(""));
    });
    fc.assert(property, { seed: 13, numRuns: 25 });
  });
});

test.each<[ToolParserName, string]>([
  ["hermes", "Write <tool_call> and then JSON, or <tool_call>{oops}</tool_call>. <tool_ \n"],
  ["hermes", '<tool_call>{"name": "wea'],
  ["qwen3_coder", "  <tool_call>\n<function=> and <function=unknown>"],
  ["llama3_json", ' {"name": "Alice", "parameters": {}}'],
  ["llama3_json", '{"city": "Bern", "name": "now"}'],
  ["mistral", "[TOOL_CALLS] is a token [1]"],
  ["deepseek_v3", "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>wea"],
  ["granite", "<|tool_call|>[1, 2]"],
])("%s leaves %j as text", (name, text) => {
  expect(parse(rulesFor(name), text)).toEqual([["text", text]]);
});

test.each<[ToolParserName, string, string]>([
  ["hermes", '<tool_call>{"name":"now","arguments":{}}</tool_call>', "{}"],
  ["hermes", '<tool_call>{"name":"now"}</tool_call>', "{}"],
  ["hermes", '<tool_call>{"name":"now","arguments":null}', "{}"],
  ["hermes", '<tool_call>{"name":"now","arguments":"{\\"a\\": 1.0}"}</tool_call>', '{"a": 1.0}'],
  ["hermes", '<tool_call>{"name":"now","arguments":{"a":[1</tool_call>', '{"a":[1'],
  ["llama3_json", '\n{"name": "now", "parameters": {"a": 1}}', '{"a": 1}'],
  [
    "qwen3_coder",
    "<function=now>\n<parameter=a>\nx\n<parameter=b>\n1\n</function>\n</tool_call>",
    '{"a": "x", "b": 1}',
  ],
])("%s reads the arguments of %j as %s", (name, text, json) => {
  expect(parse(rulesFor(name), text)).toEqual([["now", json]]);
});

test("a marker inside an answer that a grammar enforces is part of that answer", () => {
  const answer = JSON.stringify({ example: "[TOOL_CALLS]now[ARGS]{}" });
  expect(parse(rulesFor("mistral", { exclusive: true }), answer)).toEqual([["text", answer]]);
});

describe("XML parameters", () => {
  const $defs = { Count: { type: "integer" }, Loop: { anyOf: [{ $ref: "#/$defs/Loop" }, { type: "string" }] } };
  const rulesWith = (schema: object) =>
    rulesFor("qwen3_coder", {
      tools: [{ type: "function", function: { name: "f", parameters: { properties: { p: schema }, $defs } } }],
    });
  const opening = "<tool_call>\n<function=f>\n<parameter=p>\n";

  test.each([
    [{ anyOf: [{ type: "array" }, { type: "null" }] }, '[{"a":1}]', '[{"a":1}]'],
    [{ type: "string" }, "00501", '"00501"'],
    [{ type: "string" }, "null", '"null"'],
    [{ type: "string" }, "\n  <b>indented</b>\n", '"\\n  <b>indented</b>\\n"'],
    [{ type: ["string", "null"] }, "None", "null"],
    [{ type: ["string", "null"] }, "null and void", '"null and void"'],
    [{ type: ["string", "integer"] }, "true", '"true"'],
    [{ enum: ["1", "2"] }, "1", '"1"'],
    [{ type: "boolean" }, "True", "true"],
    [{ type: "integer" }, "many", '"many"'],
    [{ $ref: "#/$defs/Count" }, "12345678901234567890", "12345678901234567890"],
    [{ $ref: "#/$defs/Loop" }, "7", '"7"'],
  ])("under %j, %j is %s", (schema, text, json) => {
    const call = `${opening}${text}\n</parameter>\n</function>\n</tool_call>`;
    expect(parse(rulesWith(schema), call)).toEqual([["f", `{"p": ${json}}`]]);
  });

  test("a long string is sent as it is written, and stays unfinished if it is cut off", () => {
    const parser = new ReplyParser(rulesWith({ type: "string" }));
    parser.push(opening + "word ".repeat(2000));
    expect(textOf(parser.take(), "call")).toBe(`{"p": "${"word ".repeat(2000)}`);
    parser.end();
    expect(parser.take()).toEqual([]);
  });
});

test.each([
  [false, " Use <think> tags.</think> ", ["text", " Use <think> tags.</think> "]],
  [false, "\n<think>\n\n</think>\n\nYes", ["text", "Yes"]],
  [false, "<thin", ["text", "<thin"]],
  [true, "Still going </thi", ["reasoning", "Still going </thi"]],
  [true, "<think>\nOpened twice\n</think>\n", ["reasoning", "Opened twice"]],
])("with reasoning open %s, %j is %j", (open, text, part) => {
  expect(parse({ reasoning: { ...THINK, open } }, text)).toEqual([part]);
});
