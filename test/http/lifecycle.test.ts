import { connect } from "node:net";
import { setImmediate as nextTurn } from "node:timers/promises";
import { describe, expect, test } from "vitest";
import { COMPLETIONS, chunksOf, jsonOf, startApi, until } from "./harness.js";

const LONG = { prompt: "a", ignore_eos: true, max_tokens: 400 };

describe("a closed connection", () => {
  test.each([
    [true, 0],
    [true, 2],
    [false, 0],
    [false, 2],
  ])("aborts every choice (stream %s, after %i steps)", async (stream, steps) => {
    const api = await startApi();
    api.engine.paused = true;
    const client = new AbortController();
    const reply = api.post(COMPLETIONS, { ...LONG, n: 2, stream }, {}, client.signal).then((sent) => sent.text());
    await until(() => expect(api.engine.open.size).toBe(2));
    for (let step = 0; step < steps; step++) api.engine.step();
    client.abort();
    await expect(reply).rejects.toThrow();
    await until(() => expect(api.engine.open.size).toBe(0));
    expect(api.logLines.map((line) => JSON.parse(line))).toMatchObject([{ status: 499, finish: "abort" }]);
    expect((await api.metrics())['vllm:request_success_total{finished_reason="abort"}']).toBe(2);
  });

  test("aborts pipelined requests too", async () => {
    const api = await startApi();
    api.engine.paused = true;
    const body = JSON.stringify({ ...LONG, stream: true });
    const head = `POST ${COMPLETIONS} HTTP/1.1\r\nhost: a\r\ncontent-type: application/json\r\ncontent-length: ${body.length}`;
    const socket = connect(Number(new URL(api.url).port), "127.0.0.1");
    socket.write(`${head}\r\n\r\n${body}`.repeat(3));
    await until(() => expect(api.engine.open.size).toBe(3));
    socket.destroy();
    await until(() => expect([api.engine.open.size, api.logLines.length]).toEqual([0, 3]));
  });
});

test("past the queue's bound, requests get a 503 at once, until there is room again", async () => {
  const api = await startApi({ maxQueuedRequests: 12 });
  api.engine.paused = true;
  const body = { prompt: "a", stream: true };
  const responses = await Promise.all(Array.from({ length: 200 }, () => api.post(COMPLETIONS, body)));
  const refused = responses.filter((response) => response.status === 503);
  expect([refused.length, api.engine.requests.length]).toEqual([184, 16]);
  expect(refused[0].headers.get("retry-after")).toBe("1");
  // This prompt is too long, which only tokenising it would show.
  expect((await api.post(COMPLETIONS, { prompt: "a".repeat(600) })).status).toBe(503);
  expect((await api.get("/health")).status).toBe(200);

  api.engine.resume();
  await Promise.all(responses.map((response) => response.text()));
  await until(() => expect(api.logLines).toHaveLength(201));
  expect((await api.json(COMPLETIONS, { prompt: "a", n: 20 })).choices).toHaveLength(20);
  expect((await api.metrics())['octavo:requests_refused_total{reason="overloaded"}']).toBe(185);
});

test("for a client that stops reading, tokens merge into few frames and none is lost", async () => {
  const tokens = 40_000;
  // The name is in every frame, so frames are large and the socket's buffers fill early.
  const api = await startApi({ servedModelNames: ["m".repeat(4000)] }, { maxModelLength: 2 * tokens });
  api.engine.paused = true;
  const stalled = await api.post(COMPLETIONS, { ...LONG, max_tokens: tokens, stream: true });
  for (let step = 1; step < tokens - 100; step++) {
    api.engine.step();
    await nextTurn();
  }
  api.engine.resume();
  expect((await api.json(COMPLETIONS, { prompt: "a", max_tokens: 2 })).choices[0].text).toBe("xx");
  const chunks = await chunksOf(stalled);
  expect(chunks.map((chunk) => chunk.choices[0].text).join("")).toBe("x".repeat(tokens));
  expect(chunks.at(-1).choices[0].finish_reason).toBe("length");
  expect(chunks.length).toBeLessThan(tokens / 2);
});

describe("a failure", () => {
  test("of one sequence ends its request and no other", async () => {
    const api = await startApi();
    api.engine.paused = true;
    const failing = api.post(COMPLETIONS, { ...LONG, n: 2 });
    await until(() => expect(api.engine.open.size).toBe(2));
    const bystander = await api.post(COMPLETIONS, { prompt: "a", stream: true });
    api.engine.failOldest("the logits are NaN");
    expect(api.engine.open.size).toBe(1);
    expect((await jsonOf(await failing)).error).toMatchObject({ code: 500, message: expect.stringContaining("NaN") });
    api.engine.resume();
    expect(await chunksOf(bystander)).toHaveLength(16);
  });

  test("of the engine ends streams with an error frame, and fails /health and new work", async () => {
    const api = await startApi();
    api.engine.paused = true;
    const response = await api.post(COMPLETIONS, { ...LONG, stream: true });
    for (let step = 0; step < 5; step++) api.engine.step();
    api.engine.fail({ rank: 1, message: "rank 1 died" });
    const chunks = await chunksOf(response);
    expect(chunks).toHaveLength(6);
    expect(chunks[5].error).toMatchObject({ type: "InternalServerError", code: 500 });
    expect([(await api.get("/health")).status, (await api.post(COMPLETIONS, LONG)).status]).toEqual([503, 503]);
    expect(await api.metrics()).toMatchObject({
      'octavo:rank_up{rank="0",device="card 0"}': 1,
      'octavo:rank_up{rank="1",device="card 1"}': 0,
      'octavo:http_requests_total{route="/v1/completions",status="500"}': 1,
    });
  });
});

describe("shutdown", () => {
  test("refuses new work, lets streams finish, then closes", async () => {
    const api = await startApi();
    api.engine.paused = true;
    const response = await api.post(COMPLETIONS, { ...LONG, stream: true });
    const closed = api.server.shutdown(3600);
    expect([(await api.get("/health")).status, (await api.post(COMPLETIONS, LONG)).status]).toEqual([503, 503]);
    api.engine.resume();
    const deltas = (await chunksOf(response)).map((chunk) => chunk.choices[0]);
    expect(deltas.map((delta) => delta.text).join("")).toHaveLength(400);
    await closed;
    await expect(api.get("/health")).rejects.toThrow();
  });

  test("fails what outlasts its timeout", async () => {
    const api = await startApi();
    api.engine.paused = true;
    const streamed = await api.post(COMPLETIONS, { ...LONG, stream: true });
    const whole = api.post(COMPLETIONS, LONG);
    await until(() => expect(api.engine.open.size).toBe(2));
    await api.server.shutdown(0.01);
    expect(await chunksOf(streamed)).toMatchObject([{ error: { code: 503 } }]);
    expect([(await whole).status, api.engine.open.size]).toEqual([503, 0]);
  });
});
