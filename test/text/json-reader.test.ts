import fc from "fast-check";
import { expect, test } from "vitest";
import { JsonError, NumberLiteral, readJson, writtenEntries } from "../../src/text/json-reader.js";
import { finish } from "./folders.js";

const LIMITS = { nesting: 64, values: 1e6 };
const read = (text: string) => finish(readJson(text, LIMITS));

test("it accepts, refuses and builds what JSON.parse does", () => {
  const damage = fc.constantFrom("", ...'"\\,:[]{}-+.eE0 \n\t\u00a0utn', "\\u12", "01");
  const ids = fc.array(fc.nat(2e5), { minLength: 9, maxLength: 30 });
  const lists = fc.tuple(ids, fc.nat(1)).map(([list, indent]) => JSON.stringify(list, null, indent));
  const property = fc.property(
    fc.oneof({ arbitrary: fc.json({ stringUnit: "binary" }), weight: 4 }, lists),
    fc.nat(),
    fc.nat(1),
    damage,
    (json, at, cut, insert) => {
      const text = json.slice(0, at % json.length) + insert + json.slice((at % json.length) + cut);
      let reference: unknown;
      try {
        reference = JSON.parse(text);
      } catch {
        expect(() => read(text)).toThrow(JsonError);
        return;
      }
      expect(read(text)).toEqual(reference);
    },
  );
  fc.assert(property, { seed: 8, numRuns: 5000 });
});

test("__proto__ is a key like any other", () => {
  const value = read('{"__proto__": {"admin": true}}') as { admin?: boolean };
  expect([value.admin, JSON.stringify(value)]).toEqual([undefined, '{"__proto__":{"admin":true}}']);
});

test("it notes the order of keys and the numbers that JavaScript would respell", () => {
  const value = read('{"b": 1.0, "2": 0.5, "1": 9007199254740993, "a": 1e2, "a": 3}') as object;
  expect([...writtenEntries(value)]).toEqual([
    ["b", new NumberLiteral("1.0")],
    ["2", 0.5],
    ["1", new NumberLiteral("9007199254740993")],
    ["a", 3],
  ]);
});

test.each([
  ["token ids", `[${"12345,".repeat(200_000)}1]`],
  ["escapes", `"${'\\"\\ud83e\\udda9\\\\é'.repeat(70_000)}"`],
  ["plain text", `"${"a".repeat(1_200_000)}"`],
])("a megabyte of %s is read in many steps", (_name, text) => {
  expect([...readJson(text, LIMITS)].length).toBeGreaterThan(30);
  expect(JSON.stringify(read(text)) === JSON.stringify(JSON.parse(text))).toBe(true);
});
