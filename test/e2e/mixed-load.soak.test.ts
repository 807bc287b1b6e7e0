import { once } from "node:events";
import { Agent, type IncomingMessage, request } from "node:http";
import { text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import fc from "fast-check";
import { expect, test } from "vitest";
import type { Server } from "../support/server.js";
import { expectIdle, greedy, promptOf, serve, writeQuickModel } from "./helpers.js";

const REQUESTS = 100_000;
const ROUNDS = 10;
const CLIENTS = 48;

const folder = await writeQuickModel();
const agent = new Agent({ keepAlive: true });

interface Call {
  path: string;
  body: object | string;
}

const conversations = fc.record({ stem: fc.nat(3), tail: fc.string({ maxLength: 30 }) }).map(({ stem, tail }) => ({
  path: "/v1/chat/completions",
  fields: { messages: [{ role: "user", content: `Shared opening ${stem}. `.repeat(2 * stem) + tail }] },
}));
const completions = fc
  .record({
    prompt: fc.oneof(
      fc.string({ minLength: 1, unit: "grapheme" }),
      fc.tuple(fc.integer({ min: 1, max: 120 }), fc.nat(8)).map((shape) => promptOf(...shape)),
    ),
    logprobs: fc.constantFrom(null, null, 2),
    echo: fc.constantFrom(false, false, true),
  })
  .map((fields) => ({ path: "/v1/completions", fields }));
const options = fc.record({
  max_tokens: fc.integer({ min: 1, max: 40 }),
  temperature: fc.constantFrom(0, 0.8),
  top_p: fc.constantFrom(1, 0.9),
  presence_penalty: fc.constantFrom(0, 0.5),
  seed: fc.nat(),
  n: fc.constantFrom(1, 1, 1, 3),
  stop: fc.constantFrom(null, ["a", "e"]),
  stream: fc.boolean(),
});
const VALID: Call[] = fc
  .sample(fc.tuple(fc.oneof(conversations, completions), options), { numRuns: 500, seed: 1 })
  .map(([{ path, fields }, rest]) => ({ path, body: { ...fields, ...rest } }));

const INVALID: Call[] = [
  '{"prompt": [1, 2',
  { prompt: [] },
  { prompt: [10_000] },
  { prompt: "a", top_k: 2.5 },
  { prompt: "a", max_tokens: 1e6 },
  { prompt: "a", stream: true, top_p: 7 },
  { prompt: { nested: true } },
].map((body) => ({ path: "/v1/completions", body }));

function send(server: Server, { path, body }: Call) {
  const headers = { "content-type": "application/json" };
  return request(server.url + path, { method: "POST", agent, headers }).end(
    typeof body === "string" ? body : JSON.stringify(body),
  );
}

/** The status, and each choice's text, logprobs and ending, however a stream was cut into chunks. */
async function ask(server: Server, call: Call) {
  const [reply] = (await once(send(server, call), "response")) as [IncomingMessage];
  const body = await text(reply);
  const frames = body.startsWith("data: ")
    ? body
        .trimEnd()
        .split("\n\n")
        .map((frame) => frame.slice(6))
    : [body, "[DONE]"];
  const choices: { text: string; logprobs: number[]; finishes: string[] }[] = [];
  for (const part of frames.slice(0, -1).flatMap((frame) => JSON.parse(frame).choices ?? [])) {
    choices[part.index] ??= { text: "", logprobs: [], finishes: [] };
    const choice = choices[part.index];
    choice.text += part.text ?? (part.message ?? part.delta).content ?? "";
    choice.logprobs.push(...(part.logprobs?.token_logprobs ?? []));
    if (part.finish_reason) choice.finishes.push(part.finish_reason);
  }
  return { status: reply.statusCode, choices, last: frames.at(-1) };
}

/** Leaves a stream at its first bytes, and any other request after a few milliseconds. */
async function drop(server: Server, index: number) {
  const stream = index % 20 < 10;
  const sent = send(server, {
    path: "/v1/completions",
    body: greedy(promptOf(1 + (index % 97), index % 9), 300, { stream }),
  });
  sent.on("error", () => {});
  await (stream ? once(sent, "response") : setTimeout(index % 23));
  sent.destroy();
}

test("100,000 mixed requests, a fifth invalid or dropped: no wrong or lost reply, no leaked block, flat memory", async () => {
  const alone = await serve(folder, ["--no-enable-prefix-caching", "--max-num-seqs", "1"]);
  const expected: Awaited<ReturnType<typeof ask>>[] = [];
  for (const call of VALID) expected.push(await ask(alone, call));
  expect(expected.filter(({ status, choices }) => status !== 200 || choices[0].finishes.length !== 1)).toEqual([]);
  await alone.stop();

  // Few enough blocks that cached ones are evicted all the time, and sequences are preempted.
  const server = await serve(folder, ["--block-size", "4", "--num-gpu-blocks-override", "300", "--max-num-seqs", "32"]);
  let next = 0;
  async function client(until: number) {
    while (next < until) {
      const index = next++;
      const pick = (index * 7919 + Math.floor(index / VALID.length)) % VALID.length;
      const { path, body } = VALID[pick];
      const cache_salt = index % 7 === 0 ? `tenant ${index}` : undefined;
      if (index % 10 === 3) expect((await ask(server, INVALID[index % INVALID.length])).status).toBe(400);
      else if (index % 10 === 8) await drop(server, index);
      else expect(await ask(server, { path, body: { ...(body as object), cache_salt } })).toEqual(expected[pick]);
    }
  }

  const residentMegabytes: number[] = [];
  for (let round = 1; round <= ROUNDS; round++) {
    await Promise.all(Array.from({ length: CLIENTS }, () => client((round * REQUESTS) / ROUNDS)));
    await expectIdle(server);
    residentMegabytes.push(Math.round((await server.metric("process_resident_memory_bytes")) / 1e6));
  }
  const preemptions = await server.metric("vllm:num_preemptions_total");
  const cachedTokens = await server.metric("vllm:prefix_cache_hits_total");
  console.info({ residentMegabytes, preemptions, cachedTokens });
  expect(Math.min(preemptions, cachedTokens)).toBeGreaterThan(0);
  // The heap rises and falls with collections, so troughs are compared. 25 MB is 500 bytes a request.
  expect(Math.min(...residentMegabytes.slice(-3)) - Math.min(...residentMegabytes.slice(2, 5))).toBeLessThan(25);

  server.process.kill("SIGTERM");
  expect(await server.exited).toBe(0);
});
