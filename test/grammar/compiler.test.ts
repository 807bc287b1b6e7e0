import { expect, test } from "vitest";
import type { Grammar } from "../../src/grammar/grammar.js";
import { afterReasoning } from "../../src/text/reply/reasoning.js";
import { CALL, compile, json } from "./support.js";

const regex = (pattern: string): Grammar => ({ kind: "regex", pattern, field: "regex" });
const ebnf = (source: string): Grammar => ({ kind: "ebnf", source, field: "grammar" });
const call: Grammar = { kind: "sequence", parts: [{ kind: "marker", text: "[CALL]" }, json({ type: "null" })] };
const free: Grammar = { kind: "without", marker: "[CALL]" };

type Reply = string | (string | number)[];

test.each<[string, Grammar, Reply[], Reply[]]>([
  ["a regex, from end to end", regex("\\d{2}(\\-[а-я]+)?"), ["12", "12-да"], ["1", "123", "12-Да", "x12"]],
  ["a lookahead", regex("^(?!.*aa)[ab]+$"), ["abab"], ["baab"]],
  [
    "texts",
    { kind: "choice", options: ["yes", 'yes\n"é\\', ""].map((text) => ({ kind: "text", text })) },
    ["yes", 'yes\n"é\\', ""],
    ["ye"],
  ],
  [
    "GBNF",
    ebnf('# a [comment\r\nroot ::= "[" item* "]"\r\nitem ::= root | [一-龥\\"] | "-" [^a-z\\]]'),
    ["[]", '[鱻["]-é]'],
    ["[", "[é]", "[-a]", ["[-", CALL, "]"]],
  ],
  ["a special token as a marker", call, [[CALL, "null"]], ["[CALL]null"]],
  ["no special token in a string", json({ type: "string" }), ['"[CALL]"'], [['"', CALL, '"']]],
  [
    "open reasoning",
    afterReasoning(regex("a"), { start: "<think>", end: "</think>", open: true }),
    ["x <</think>\n\na"],
    ["a", "</think>b</think>a"],
  ],
  [
    "reasoning that may open",
    afterReasoning(ebnf('root ::= "a"'), { start: "<think>", end: "</think>", open: false }),
    ["a", "<think>b</think>a"],
    ["b</think>a", "<think>a"],
  ],
  [
    "free text round calls",
    { kind: "sequence", parts: [free, { kind: "repeat", part: call, min: 0, max: 2 }] },
    ["", "[CALL", ["hi", CALL, "null", CALL, "null"]],
    ["[CALL]", [CALL, "hi"], [CALL, "null", CALL, "null", CALL, "null"]],
  ],
])("%s", async (_, grammar, accepted, refused) => {
  const { accepts } = await compile(grammar);
  for (const reply of [...accepted, ...refused]) {
    expect(await accepts(...[reply].flat()), JSON.stringify(reply)).toBe(accepted.includes(reply));
  }
});

test("min_tokens delays the end only while the grammar can go on", async () => {
  const { accepts } = await compile(regex("a+|b"), 3);
  expect([await accepts("aa"), await accepts("aaa"), await accepts("b")]).toEqual([false, true, true]);
});

test.each([
  [ebnf('root ::= "a"\nother ::= missing'), /line 2.*"missing" is not defined/],
  [ebnf('start ::= "a"'), /"root"/],
  [regex("[a-"), /Unterminated character class/],
  [regex("(?!a)a"), /matches no text/],
  [regex("[ab]*a[ab]{30}"), /nodes/],
])("refuses %j", async (grammar, message) => {
  await expect(compile(grammar)).rejects.toMatchObject({
    message: expect.stringMatching(message),
    field: grammar.field,
  });
});
