import OpenAI from "openai";
import { pino } from "pino";
import { expect, onTestFinished, vi } from "vitest";
import type { EngineInfo } from "../../src/engine/api.js";
import { createHttpServer, type HttpServerOptions } from "../../src/http/server.js";
import { loadFiles } from "../text/folders.js";
import { FakeEngine } from "./fake-engine.js";

export const COMPLETIONS = "/v1/completions";
export const CHAT = "/v1/chat/completions";
export const HELLO = [{ role: "user" as const, content: "hi" }];

export const until = (check: () => unknown) => vi.waitFor(check, { timeout: 30_000, interval: 5 });

/** A real server on loopback over a fake engine, for the length of one test. */
export async function startApi(options: Partial<HttpServerOptions> = {}, info: Partial<EngineInfo> = {}) {
  const engine = new FakeEngine();
  Object.assign(engine.info, info);
  const logLines: string[] = [];
  const server = await createHttpServer({
    engine,
    text: await loadFiles(),
    logger: pino({ base: null, timestamp: false }, { write: (line) => void logLines.push(line) }),
    servedModelNames: ["acme/tiny", "alias"],
    modelRoot: "models/tiny",
    version: "1.2.3",
    ...options,
  });
  const url = await server.listen("127.0.0.1", 0);
  onTestFinished(() => server.shutdown(0));

  const get = (path: string, headers = {}) => fetch(url + path, { headers });
  /** Strings and bytes are sent as they are. */
  const post = (path: string, body: unknown, headers = {}, signal?: AbortSignal) =>
    fetch(url + path, {
      method: "POST",
      headers: { "content-type": "application/json", ...headers },
      body: typeof body === "string" || body instanceof Uint8Array ? body : JSON.stringify(body),
      signal,
    });
  return {
    engine,
    server,
    url,
    logLines,
    get,
    post,
    client: new OpenAI({ baseURL: `${url}/v1`, apiKey: "none", maxRetries: 0 }),
    async json(path: string, body: unknown) {
      const response = await post(path, body);
      const reply = await jsonOf(response);
      expect(response.status, JSON.stringify(reply)).toBe(200);
      return reply;
    },
    stream: async (path: string, body: object) => chunksOf(await post(path, { ...body, stream: true })),
    /** Samples by name and labels, less the two labels that all of them must carry. */
    async metrics() {
      const lines = (await (await get("/metrics")).text()).split("\n").filter((line) => /^(vllm|octavo):/.test(line));
      const samples = lines.map((line) => {
        const parts = /^(.*?)\{(.*?),?model_name="acme\/tiny",engine="0"\} (.*)$/.exec(line) ?? expect.fail(line);
        return [parts[2] ? `${parts[1]}{${parts[2]}}` : parts[1], Number(parts[3])];
      });
      return Object.fromEntries(samples);
    },
  };
}

export const jsonOf = async (response: Response) => JSON.parse(await response.text());

/** Checks the framing of a whole event stream, and returns its chunks. */
export async function chunksOf(response: Response) {
  expect(response.headers.get("content-type")).toMatch(/^text\/event-stream/);
  const frames = (await response.text()).split("\n\n");
  expect(frames.splice(-2)).toEqual(["data: [DONE]", ""]);
  return frames.map((frame) => JSON.parse(/^data: ([^\n]*)$/.exec(frame)?.[1] ?? expect.fail(frame)));
}
