import { request } from "node:http";
import { expect, onTestFinished, test, vi } from "vitest";
import { COMPLETIONS, startApi, until } from "./harness.js";

vi.mock("../../src/http/limits.js", async (original) => {
  const limits = await original<{ LIMITS: object }>();
  return { ...limits, LIMITS: { ...limits.LIMITS, bodyBytes: 1000 }, MAX_OPEN_BODY_BYTES: 1500 };
});

const BODY = { prompt: "a", user: "u".repeat(700) };

function upload(url: string, headers = {}) {
  const pending = request(url + COMPLETIONS, {
    method: "POST",
    headers: { "content-type": "application/json", ...headers },
  });
  const status = new Promise((resolve) =>
    pending.on("response", (reply) => resolve(reply.resume().statusCode)).on("error", resolve),
  );
  onTestFinished(() => void pending.destroy());
  return { pending, status };
}

test("bodies count from their first byte, until their client leaves", async () => {
  const api = await startApi();
  const { pending } = upload(api.url);
  pending.write(" ".repeat(900));
  await until(async () => expect((await api.post(COMPLETIONS, BODY)).headers.get("retry-after")).toBe("1"));
  await api.json(COMPLETIONS, { prompt: "small" });
  pending.destroy();
  await until(() => api.json(COMPLETIONS, BODY));
  expect(api.logLines.filter((line) => line.includes("unexpected"))).toEqual([]);
});

test("a length that is only announced shuts no one out", async () => {
  const api = await startApi();
  for (const _ of [1, 2]) upload(api.url, { "content-length": 1000 }).pending.flushHeaders();
  for (const _ of [1, 2, 3]) await api.json(COMPLETIONS, BODY);
});

test("a body with no stated length is refused once it passes the limit", async () => {
  const { pending, status } = upload((await startApi()).url);
  pending.write(" ".repeat(1001));
  expect(await status).toBe(413);
});

test("a character may be split between packets", async () => {
  const api = await startApi();
  const { pending, status } = upload(api.url);
  for (const byte of Buffer.from('\ufeff{"prompt": "🦩"}')) pending.write(Buffer.of(byte));
  pending.end();
  expect([await status, ...api.engine.requests[0].prompt]).toEqual([200, ...Buffer.from("🦩")]);
});
