import { setTimeout as sleep } from "node:timers/promises";
import { expect, test, vi } from "vitest";
import { COMPLETIONS, chunksOf, startApi, until } from "./harness.js";

vi.mock("../../src/http/limits.js", async (original) => ({ ...(await original<object>()), CLIENT_PATIENCE_MS: 200 }));

test("a client that never reads again loses its connection and its place", async () => {
  // The name is in every frame, so frames are large and the socket's buffers fill early.
  const api = await startApi({ servedModelNames: ["m".repeat(100_000)] }, { maxModelLength: 2 ** 30 });
  const stalled = await api.post(COMPLETIONS, { prompt: "a", max_tokens: 2 ** 29, stream: true });
  await until(() => expect(api.engine.open.size).toBe(0));
  expect(JSON.parse(api.logLines[0])).toMatchObject({ status: 499, finish: "abort" });
  await expect(stalled.text()).rejects.toThrow();
});

test("waiting for the engine does not count against a client", async () => {
  const api = await startApi();
  api.engine.paused = true;
  const waiting = await api.post(COMPLETIONS, { prompt: "a", stream: true });
  await sleep(600);
  api.engine.resume();
  expect(await chunksOf(waiting)).toHaveLength(16);
});
