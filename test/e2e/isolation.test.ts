/** No request, however odd or abandoned, harms another or leaves work behind. */

import { describe, expect, test } from "vitest";
import { TEST_VOCABULARY_SIZE } from "../support/checkpoint-tokenizer.js";
import { expectIdle, greedy, openStream, PATIENCE, promptOf, sabotage, serve, writeQuickModel } from "./helpers.js";

/** Its embedding is NaN. `promptOf` never yields it. */
const POISON = 253;
const folder = await writeQuickModel({
  format: "f32",
  adjust(name, values) {
    if (name.includes("embed_tokens")) values.fill(Number.NaN, POISON * 64, (POISON + 1) * 64);
  },
});
const steady = (length: number, maxTokens: number, rest: object = {}) =>
  greedy(promptOf(length), maxTokens, { logit_bias: { [POISON]: -100 }, ...rest });

test("odd requests get their due, and a stream beside them is unharmed", async () => {
  const server = await serve(folder, [], sabotage({ stepMs: 2 }));
  const stream = await openStream(server, steady(10, 400));
  const statusOf = async (fields: object) => (await server.post("/v1/completions", steady(3, 4, fields))).status;

  for (const id of [TEST_VOCABULARY_SIZE, -1]) {
    for (const fields of [
      { prompt: [id] },
      { logit_bias: { [id]: 1 } },
      { stop_token_ids: [id] },
      { allowed_token_ids: [id] },
    ]) {
      expect(await statusOf(fields), JSON.stringify(fields)).toBe(400);
    }
  }
  expect(await Promise.all([{ top_k: 2.5 }, { prompt: [] }].map(statusOf))).toEqual([400, 400]);
  const valid = [
    { echo: true, max_tokens: 0 },
    { echo: true, max_tokens: 0, logprobs: 1 },
    { temperature: 1e-30 },
    { temperature: 1, top_k: 5_000_000 },
    { temperature: 1, top_p: 1e-60 },
  ];
  expect(await Promise.all(valid.map(statusOf))).toEqual(valid.map(() => 200));

  // Two whole blocks, with the NaN inside the last token's attention window.
  const poisoned = [...promptOf(30, 1), POISON, ...promptOf(4)];
  for (const attempt of [1, 2]) expect(await statusOf({ prompt: poisoned }), `attempt ${attempt}`).toBe(500);
  expect(await server.metric("vllm:prefix_cache_hits_total")).toBe(0);

  expect(await stream.text).toBe((await server.client.completions.create(steady(10, 400))).choices[0].text);
  await expectIdle(server);
});

test("the logprobs of sixteen 6,000-token prompts come in slices, and agree with a short prompt's", async () => {
  const server = await serve(folder, ["--max-num-batched-tokens", "8192"]);
  const score = async (prompt: number[][]) => {
    const { choices } = await server.client.completions.create({ ...steady(1, 1), prompt, echo: true, logprobs: 1 });
    return choices.map((choice) => choice.logprobs?.token_logprobs ?? []);
  };
  const long = await score(Array.from({ length: 16 }, (_, variant) => promptOf(6000, variant)));
  expect(long.map((logprobs) => logprobs.filter((logprob) => logprob < 0).length)).toEqual(Array(16).fill(6000));
  const [short] = await score([promptOf(600, 15)]);
  expect(long[15].slice(0, 600)).toEqual(short.slice(0, 600));
});

describe.each([true, false])("with stream: %s", (stream) => {
  test("a closed connection frees its work, whether in decode, in prefill or queued", async () => {
    // Left alone, each of these would take far longer than the test waits.
    const server = await serve(
      folder,
      ["--max-num-seqs", "2", "--max-num-batched-tokens", "2"],
      sabotage({ stepMs: 20 }),
    );
    const load = async () => [
      await server.metric("vllm:num_requests_running"),
      await server.metric("vllm:num_requests_waiting"),
    ];
    const clients: AbortController[] = [];
    for (const [length, expected] of [
      [1, [1, 0]],
      [10_000, [2, 0]],
      [5, [2, 1]],
    ] as const) {
      const client = new AbortController();
      clients.push(client);
      server
        .post("/v1/completions", steady(length, 20_000, { stream }), client.signal)
        .then((reply) => reply.text())
        .catch(() => {});
      await expect.poll(load, PATIENCE).toEqual(expected);
    }
    for (const expected of [
      [2, 0],
      [1, 0],
      [0, 0],
    ]) {
      clients.pop()?.abort();
      await expect.poll(load, PATIENCE).toEqual(expected);
    }
    await expectIdle(server);
  });
});

test("past the queue's cap, requests get a 503 and the others carry on", async () => {
  const server = await serve(folder, ["--max-num-seqs", "4", "--max-num-queued-reqs", "12"], sabotage({ stepMs: 20 }));
  const clients = new AbortController();
  const replies: Response[] = [];
  for (let i = 0; i < 200; i++) {
    server.post("/v1/completions", steady(4, 20_000, { stream: true }), clients.signal).then(
      (reply) => replies.push(reply),
      () => {},
    );
  }
  const refused = () => replies.filter((reply) => reply.status === 503 && reply.headers.has("retry-after")).length;
  await expect.poll(refused, PATIENCE).toBe(200 - 4 - 12);
  await expect.poll(() => server.metric("vllm:num_requests_waiting"), PATIENCE).toBe(12);
  expect(await server.metric("vllm:num_requests_running")).toBe(4);
  clients.abort();
  await expectIdle(server);
  expect((await server.post("/v1/completions", steady(4, 2))).status).toBe(200);
});
