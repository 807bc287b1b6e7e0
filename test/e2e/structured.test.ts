import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { afterAll, beforeAll, expect, test } from "vitest";
import { SCHEMAS, validator } from "../grammar/support.js";
import { TEST_EOS_TOKEN } from "../support/checkpoint-tokenizer.js";
import { type Server, startServer } from "../support/server.js";
import {
  expectIdle,
  greedy,
  ON_CPU,
  openStream,
  promptOf,
  sabotage,
  scratchFolder,
  serve,
  writeQuickModel,
} from "./helpers.js";

/** A random model needs some urging to close what it opens. */
const URGE_TO_CLOSE = Object.fromEntries([...Buffer.from('"]},@.'), TEST_EOS_TOKEN].map((token) => [token, 3]));

let folder: string;
let server: Server;
beforeAll(async () => {
  folder = await writeQuickModel();
  server = await startServer([folder, "--served-model-name", "test", ...ON_CPU]);
});
afterAll(() => server.stop());

async function complete(fields: object, target = server) {
  const request = { model: "test", prompt: "A poem:", max_tokens: 400, temperature: 1, seed: 1, ...fields };
  return (await target.client.completions.create(request)).choices;
}

const formatOf = (schema: unknown) => ({
  response_format: { type: "json_schema", json_schema: { name: "x", schema } },
});

test("replies that finish are valid, under many schemas", async () => {
  for (const [name, schema] of Object.entries(SCHEMAS)) {
    const validate = validator(schema);
    const choices = await complete({ ...formatOf(schema), n: 4, logit_bias: URGE_TO_CLOSE });
    const finished = choices.filter((choice) => choice.finish_reason === "stop");
    expect(finished.length, name).toBeGreaterThan(0);
    for (const { text } of finished) expect(validate(JSON.parse(text)), `${name}: ${text}`).toBe(true);
  }
  await expectIdle(server);
});

test.each([
  [{ guided_json: { type: "boolean" } }, /^(true|false)$/],
  [{ guided_json: '{"const": 5}' }, /^5$/],
  [{ guided_regex: "[a-c]{3}" }, /^[a-c]{3}$/],
  [{ guided_choice: ["yes", "no"], ignore_eos: true }, /^(yes|no)$/],
  [{ guided_grammar: 'root ::= "(" root ")" | "x"' }, /^\(*x\)*$/],
  [{ structured_outputs: { json: { type: "null" }, regex: null }, min_tokens: 50 }, /^null$/],
  [{ structured_outputs: { regex: "a+" }, min_tokens: 9, logit_bias: { [TEST_EOS_TOKEN]: 100 } }, /^a{9}$/],
  [{ structured_outputs: { regex: "[ab]{20}b?" }, stop_token_ids: [98], logit_bias: { 98: 100 } }, /^a{20}$/],
  [{ structured_outputs: { choice: ["鱻"] } }, /^鱻$/],
  [{ structured_outputs: { grammar: 'root ::= "x"' } }, /^x$/],
  [{ response_format: { type: "json_object" }, logit_bias: { 125: 100 } }, /^\{\}$/],
])("%j is enforced", async (fields, expected) => {
  expect(await complete(fields)).toMatchObject([{ text: expect.stringMatching(expected), finish_reason: "stop" }]);
});

test("a model that prefers white space still closes its object", async () => {
  const schema = { type: "object", properties: { ok: { type: "boolean" } }, required: ["ok"] };
  const messages = [{ role: "user", content: "Well?" }];
  const fields = { messages, ...formatOf(schema), max_tokens: 100, logit_bias: { 32: 20, 10: 25 } };
  const { choices } = await (await server.post("/v1/chat/completions", fields)).json();
  expect(choices[0].finish_reason).toBe("stop");
  expect(JSON.parse(choices[0].message.content)).toEqual({ ok: expect.any(Boolean) });
});

test("a bad format gets a 400 that names its fault, and a running stream is unharmed", async () => {
  const request = greedy(promptOf(9), 1500);
  const stream = await openStream(server, request);
  const field = "response_format.json_schema.schema";
  for (const [fields, param, fault] of [
    [formatOf({ type: "strng" }), field, "#/type"],
    [formatOf({ type: "string", pattern: "[a-" }), field, '"pattern"'],
    [formatOf({ $ref: "#/$defs/nothing" }), field, '"$ref"'],
    [formatOf(undefined), field, "is required"],
    [{ guided_json: "{" }, "guided_json", "JSON"],
    [{ guided_json: `${'{"items":'.repeat(1e5)}{}${"}".repeat(1e5)}` }, "guided_json", "cannot be used"],
    [{ guided_grammar: "root ::= missing" }, "guided_grammar", '"missing"'],
    [{ guided_regex: "a", guided_choice: ["a"] }, "guided_choice", "guided_regex"],
    [{ structured_outputs: { schema: {} } }, "structured_outputs", "must have one of"],
    [{ structured_outputs: { structural_tag: "{}" } }, "structured_outputs.structural_tag", "not supported"],
  ] as const) {
    const refusal = { status: 400, param, message: expect.stringContaining(fault) };
    await expect(complete({ ...fields, stream: true })).rejects.toMatchObject(refusal);
  }
  expect(await stream.text).toBe((await complete(request))[0].text);
});

test.each([
  { guided_regex: "ab", allowed_token_ids: [97] },
  { guided_regex: "abc", stop_token_ids: [98] },
  { guided_grammar: 'root ::= "a" never\nnever ::= never' },
])("%j leaves no token after the first, which is the request's fault", async (fields) => {
  await expect(complete(fields)).rejects.toMatchObject({
    status: 400,
    message: expect.stringContaining("cannot go on"),
  });
  await expectIdle(server);
});

test("a seeded reply is the same under preemption on two ranks, beside plain and abandoned streams", async () => {
  const fields = { guided_regex: "([a-z]{3} ){30}", n: 4, max_tokens: 150, logprobs: 1 };
  const textsOf = async (target: Server) => (await complete(fields, target)).map(({ text }) => text);
  const roomy = await serve(folder, ["-tp", "2"]);
  // Pretend cards, because only cards keep two steps in flight.
  const nccl = join(scratchFolder(), "libnccl.so.2");
  writeFileSync(nccl, "");
  const cards = [{ name: "Pretend", capability: 90, memoryBytes: 1e9 }];
  const flags = ["--device", "auto", "--device-ids", "0,0", "--num-gpu-blocks-override", "14", "--max-num-seqs", "8"];
  const cramped = await serve(folder, flags, sabotage({ cards }, { OCTAVO_NCCL_LIBRARY: nccl }));
  expect(cramped.log()).toContain("Using CUDA");
  const plain = greedy(promptOf(9), 150);
  const expected = [await textsOf(roomy), (await complete(plain, roomy))[0].text];
  for (const text of expected[0]) expect(text).toMatch(/^([a-z]{3} ){30}$/);

  const abandoned = await cramped.client.completions.create({ ...plain, ...fields, stream: true });
  for await (const _ of abandoned) break;
  const stream = await openStream(cramped, plain);
  expect([await textsOf(cramped), await stream.text]).toEqual(expected);
  expect(await cramped.metric("vllm:num_preemptions_total")).toBeGreaterThan(0);
  await expectIdle(cramped);
});
