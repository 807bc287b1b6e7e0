import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { hash } from "../../src/bench/kernels/random.js";
import { compile, json, SCHEMAS, validator } from "./support.js";

function seeded(seed: number) {
  let count = 0;
  return () => hash(seed, count++) / 2 ** 32;
}

/** Returns how many walks ended. */
async function expectValidWalks(schema: object, walks: number) {
  const [grammar, validate] = [await compile(json(schema)), validator(schema)];
  let ended = 0;
  for (let seed = 1; seed <= walks; seed++) {
    const text = await grammar.wander(seeded(seed));
    if (text === undefined) continue;
    expect(validate(JSON.parse(text)), `${text}: ${JSON.stringify(validate.errors)}`).toBe(true);
    ended++;
  }
  return ended;
}

describe("whatever the masks allow is valid", () => {
  test.each(Object.entries(SCHEMAS))("%s", async (_, schema) => {
    expect(await expectValidWalks(schema, 16)).toBeGreaterThan(3);
  });

  test("under random schemas", async () => {
    const range = (low: string, high: string, starts: number[], widths: number[]) =>
      fc.tuple(fc.constantFrom(...starts), fc.constantFrom(...widths), fc.nat(3)).map(([start, width, which]) => ({
        ...(which & 1 && { [low]: start }),
        ...(which & 2 && { [high]: start + width }),
      }));
    const typed = (type: string, ...rest: fc.Arbitrary<object>[]) =>
      fc.tuple(...rest).map((keywords): object => Object.assign({ type }, ...keywords));
    const { schema } = fc.letrec<{ schema: object }>((tie) => ({
      schema: fc.oneof(
        { maxDepth: 3 },
        typed("string", range("minLength", "maxLength", [0, 1, 3, 5, 9], [0, 2, 7, 15])),
        typed("integer", range("minimum", "exclusiveMaximum", [-101, -1.5, 0, 99], [2, 17, 1e6])),
        typed("number", range("exclusiveMinimum", "maximum", [-10, -0.001, 0, 0.1, 9.99], [1e-4, 1, 250.5])),
        typed("array", fc.record({ items: tie("schema") }), range("minItems", "maxItems", [0, 1, 2], [0, 1, 3])),
        typed(
          "array",
          fc.record({ prefixItems: fc.tuple(tie("schema"), tie("schema")), items: fc.boolean(), minItems: fc.nat(2) }),
        ),
        typed(
          "object",
          fc.record({ additionalProperties: tie("schema") }),
          range("minProperties", "maxProperties", [0, 1], [0, 2]),
        ),
        typed(
          "object",
          fc.record({
            properties: fc.record({ a: tie("schema"), 'b"': tie("schema"), é: tie("schema") }),
            required: fc.subarray(["a", 'b"', "é"]),
          }),
        ),
        fc.record({ anyOf: fc.tuple(tie("schema"), tie("schema")) }),
      ),
    }));
    let ended = 0;
    for (const sample of fc.sample(schema, { seed: 8, numRuns: 60 })) ended += await expectValidWalks(sample, 4);
    expect(ended).toBeGreaterThan(150);
  });
});

describe("the masks agree with ajv on both sides of a bound", () => {
  const numbers = [-1e6, -13, -12, -1.26, -1.25, -1, -0.5, 0, 0.001, 0.1, 0.11, 0.3, 1, 9, 10, 99.5, 100, 1204, 1205];
  const strings = [0, 1, 2, 3, 4, 5, 8, 9, 10, 11, 200, 201].flatMap((n) =>
    ["a", "\n", "🦩", "\u0001"].map((c) => c.repeat(n)),
  );
  const arrays = [0, 1, 2, 3, 4, 139, 140, 141].map((length) => Array(length).fill(1));
  const objects = [
    {},
    { a: 1 },
    { b: 1 },
    { c: 1 },
    { a: 1, b: 1 },
    { a: 1, c: 1 },
    { b: 1, c: 1 },
    { a: 1, b: 1, c: 1 },
  ];
  const properties = { a: {}, b: {}, c: {} };
  test.each<[object, unknown[]]>([
    [{ type: "integer", minimum: -12, maximum: 1204 }, numbers],
    [{ type: "number", exclusiveMinimum: 0.1, exclusiveMaximum: 100 }, numbers],
    [{ type: "number", minimum: -1.25, exclusiveMaximum: 0 }, numbers],
    [{ type: "number", exclusiveMinimum: 0 }, numbers],
    [{ type: "number", maximum: -1 }, numbers],
    [{ type: "string", minLength: 2, maxLength: 4 }, strings],
    [{ type: "string", minLength: 5, maxLength: 10 }, strings],
    [{ type: "string", minLength: 9 }, strings],
    [{ type: "string", maxLength: 200 }, strings],
    [{ type: "string", pattern: "b[é-ü]|^c$" }, ["abéc", "bü", "bè", "c", "cc", "\nbé"]],
    [{ type: "array", items: { const: 1 }, minItems: 2, maxItems: 140 }, arrays],
    [{ type: "array", prefixItems: [{}, {}, {}], items: false, minItems: 1 }, arrays],
    [{ properties }, objects],
    [{ properties, required: ["b"] }, objects],
    [{ properties, minProperties: 1 }, objects],
  ])("%j", async (schema, values) => {
    const [grammar, validate] = [await compile(json(schema)), validator(schema)];
    for (const value of values) {
      for (const text of new Set([JSON.stringify(value), JSON.stringify(value, null, 2)])) {
        expect(await grammar.accepts(text), text).toBe(validate(value));
      }
    }
  });
});

test("white space is capped, and strings hold no raw control character", async () => {
  const { accepts } = await compile(json({ type: "object" }));
  expect(await accepts(`{\n${" ".repeat(20)}"a": "\\ud83e\\udda9"}`)).toBe(true);
  for (const text of [`{\n${" ".repeat(21)}"a":1}`, '{\n\n\n"a":1}', '{"a":"\t"}', " {}", "{} ", "[]"]) {
    expect(await accepts(text), text).toBe(false);
  }
});

test.each<[string, unknown]>([
  ["#/type must be equal to one of", { type: "strng" }],
  ["#/prefixItems/0/minimum must be number", { prefixItems: [{ minimum: "1" }] }],
  ["must be object,boolean", 7],
  ['"pattern" at #/properties/a', { properties: { a: { pattern: "[a-" } } }],
  ['"pattern"', { pattern: "(a+)\\1" }],
  ['"pattern"', { pattern: "\\bword" }],
  ['"$ref" at #, which points to nothing', { $ref: "#/$defs/missing" }],
  ["points to nothing", { $ref: "#/constructor" }],
  ["within the schema", { $ref: "other.json" }],
  ["leads back to itself", { $ref: "#" }],
  ["leads back to itself", { anyOf: [{ $ref: "#" }, { type: "null" }] }],
  ['"format"', { format: "email", minLength: 1e6 }],
  ['"format"', { type: "string", format: "sonnet" }],
  ['"multipleOf"', { multipleOf: 3 }],
  ['"uniqueItems"', { uniqueItems: true }],
  ['"not"', { not: { type: "string" } }],
  ['"if"', { if: {}, else: {} }],
  ['"contains"', { contains: {} }],
  ['"dependentRequired"', { dependentRequired: { a: ["b"] } }],
  ['"oneOf"', { oneOf: [{ type: "integer" }, { type: "number" }] }],
  ['"oneOf"', { oneOf: [{ properties: { a: { const: 1 } }, required: ["a"] }, { properties: { a: { const: 2 } } }] }],
  ['"minProperties"', { minProperties: 2 }],
  ['"maxProperties"', { properties: { a: {}, b: {} }, maxProperties: 1 }],
  ["allows no value", { type: "integer", minimum: 1.2, maximum: 1.8 }],
  ["allows no value", { type: "object", required: ["a"], additionalProperties: false }],
])("refuses with %s: %j", async (message, schema) => {
  await expect(compile(json(schema))).rejects.toMatchObject({
    message: expect.stringContaining(message),
    field: "schema",
  });
});
