import { expect, test } from "vitest";
import { z } from "zod";
import { translate } from "../../src/grammar/translate.js";
import { ReplyParser } from "../../src/text/reply/parser.js";
import { callGrammar } from "../../src/text/tools/call-grammar.js";
import { type ToolParserName, toolFormatNamed } from "../../src/text/tools/formats.js";
import { compile, SCHEMAS, validator } from "../grammar/support.js";

const PARAMETERS: Record<string, object | undefined> = {
  none: undefined,
  mixed: z.toJSONSchema(
    z.object({
      a: z.enum(["1", "true", " x "]),
      b: z.int().optional(),
      c: z.string().max(3),
      d: z.array(z.null()).max(2),
    }),
  ),
  pydantic: SCHEMAS.pydantic,
  recursive: SCHEMAS["zod recursion"],
};
const callable = Object.entries(PARAMETERS).map(([name, parameters]) => ({
  name,
  parameters: parameters as never,
  field: name,
}));
const tools = callable.map((tool) => ({ type: "function" as const, function: tool }));

test.each<[ToolParserName, boolean?]>([
  ["hermes"],
  ["qwen3_coder"],
  ["llama3_json"],
  ["mistral"],
  ["mistral", true],
  ["deepseek_v3"],
  ["deepseek_v31"],
  ["granite"],
])("whatever %s's grammar allows parses back into valid calls and nothing else (%#)", async (name, hasArgs = false) => {
  const format = toolFormatNamed(name, () => hasArgs);
  const grammar = await compile(callGrammar(format, callable, true));
  let state = 8;
  const random = () => {
    state = (state * 48_271) % 2_147_483_647;
    return state / 2_147_483_647;
  };
  const seen = new Set<string>();
  for (let walk = 0; walk < 200 && (walk < 8 || seen.size < callable.length); walk++) {
    const text = await grammar.wander(random, 600);
    if (text === undefined) continue;
    const parser = new ReplyParser({ calls: { format, tools, parallel: true, enforced: true, exclusive: true } });
    parser.push(text);
    parser.end();
    const parts = parser.take();
    expect(parts.length, text).toBeGreaterThan(0);
    for (const { call = expect.fail(text), text: json } of parts) {
      seen.add(call.name);
      expect(validator(PARAMETERS[call.name] ?? { const: {} })(JSON.parse(json)), text).toBe(true);
    }
  }
  expect([...seen].sort()).toEqual(Object.keys(PARAMETERS).sort());
});

test("a list of calls needs no more rules than one call", () => {
  const format = toolFormatNamed("hermes", () => false);
  const countRules = (parallel: boolean) =>
    translate(callGrammar(format, callable, parallel), new Map()).ebnf.split("::=").length;
  expect(countRules(true)).toBe(countRules(false));
});

test("Qwen3-Coder is held to its own tags, with free text left bare", async () => {
  const parameters = z.toJSONSchema(z.object({ body: z.string(), note: z.string().nullable(), size: z.int() }));
  const format = toolFormatNamed("qwen3_coder", () => false);
  const grammar = await compile(callGrammar(format, [{ name: "write", parameters, field: "" }], false));
  const call = (size: string) =>
    '<tool_call>\n<function=write>\n<parameter=body>\n"a"\n<b>\n</parameter>\n<parameter=note>\nnull\n</parameter>\n' +
    `<parameter=size>\n${size}\n</parameter>\n</function>\n</tool_call>`;
  expect(await grammar.accepts(call("12"))).toBe(true);
  expect(await grammar.accepts(call("many"))).toBe(false);
  expect(await grammar.accepts(`${call("1")}\n${call("2")}`)).toBe(false);
});
