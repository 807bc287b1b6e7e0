import { execFileSync, spawnSync } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { get as httpsGet } from "node:https";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { readTlsFiles } from "../../src/cli/tls-files.js";
import { bytesOf, loadFiles, TURN_END } from "../text/folders.js";
import { CHAT, COMPLETIONS, HELLO, jsonOf, startApi, until } from "./harness.js";

test("models, version and tokenizer routes answer", async () => {
  const api = await startApi();
  const card = { object: "model", root: "models/tiny", max_model_len: 512 };
  expect((await api.client.models.list()).data).toMatchObject(["acme/tiny", "alias"].map((id) => ({ id, ...card })));
  expect(await api.client.models.retrieve("acme/tiny")).toMatchObject(card);
  expect(await jsonOf(await api.get("/version"))).toEqual({ version: "1.2.3" });
  expect((await api.post("/ping", "")).status).toBe(200);
  const tokens = [...bytesOf("a "), TURN_END];
  expect(await api.json("/tokenize", { prompt: "a <|im_end|>", return_token_strs: true })).toEqual({
    count: 3,
    max_model_len: 512,
    tokens,
    token_strs: ["a", "Ġ", "<|im_end|>"],
  });
  expect((await api.json("/tokenize", { prompt: "a".repeat(600) })).count).toBe(600);
  expect(await api.json("/detokenize", { tokens })).toEqual({ prompt: "a <|im_end|>" });
  for (const [path, code] of [["/nothing", 404] as const, ["/%zz", 400] as const]) {
    expect((await jsonOf(await api.get(path))).error.code).toBe(code);
  }
});

test("with keys, every route in /openapi.json but /health and /metrics needs one", async () => {
  const api = await startApi({ apiKeys: ["first", "second"] });
  const { paths } = await jsonOf(await api.get("/openapi.json", { authorization: "bearer second" }));
  expect(paths[CHAT].post.requestBody.content["application/json"].schema.properties.top_p.maximum).toBe(1);
  const open = [];
  for (const path of [...Object.keys(paths), "/nothing", "/health/../v1/models", "/%761/models"]) {
    const response = await (paths[path]?.post ? api.post(path, {}) : api.get(path));
    if (response.status !== 401) open.push(path);
  }
  expect(open).toEqual(["/health", "/metrics"]);
  expect(Object.keys(paths)).toEqual(expect.arrayContaining([COMPLETIONS, "/tokenize", "/detokenize", "/v1/models"]));
  const attempts = [{ "x-api-key": "first" }, { "x-api-key": "firs" }, { authorization: "first" }, { "x-api-key": "" }];
  const responses = await Promise.all(attempts.map((headers) => api.get("/v1/models", headers)));
  expect(responses.map((response) => response.status)).toEqual([200, 401, 401, 401]);
});

test("CORS is off unless asked for, and then covers preflights and streams", async () => {
  const origin = "https://app.example";
  const allowed = (response: Response) => response.headers.get("access-control-allow-origin");
  expect(allowed(await (await startApi()).get("/v1/models", { origin }))).toBeNull();

  const api = await startApi({ allowedOrigins: [origin], apiKeys: ["key"] });
  const headers = { origin, "access-control-request-method": "POST" };
  const preflight = await fetch(api.url + CHAT, { method: "OPTIONS", headers });
  expect([preflight.status, allowed(preflight)]).toEqual([204, origin]);
  const stream = await api.post(COMPLETIONS, { prompt: "a", stream: true }, { origin, "x-api-key": "key" });
  expect([stream.status, allowed(stream)]).toEqual([200, origin]);
  expect(allowed(await api.get("/health", { origin: "https://other.example" }))).toBeNull();
});

test.skipIf(spawnSync("openssl", ["version"]).status !== 0)("TLS serves with the given certificate", async () => {
  const folder = mkdtempSync(join(tmpdir(), "octavo-tls-"));
  onTestFinished(() => rmSync(folder, { recursive: true }));
  const request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout key.pem -out cert.pem";
  const subject = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1";
  execFileSync("openssl", `${request} ${subject}`.split(" "), { cwd: folder, stdio: "ignore" });
  const [keyFile, certFile] = [join(folder, "key.pem"), join(folder, "cert.pem")];
  const api = await startApi({ tls: readTlsFiles(keyFile, certFile) });
  const status = await new Promise((resolve, reject) => {
    httpsGet(`${api.url}/health`, { ca: readFileSync(certFile) }, (reply) => resolve(reply.statusCode)).on(
      "error",
      reject,
    );
  });
  expect(status).toBe(200);
  for (const wrong of [certFile, "absent.pem"])
    expect(() => readTlsFiles(wrong, certFile)).toThrow(/Give --ssl-keyfile/);
});

describe("the log", () => {
  test("has one line a request, with its id, counts and timings", async () => {
    const api = await startApi();
    await api.get("/health");
    const response = await api.post(COMPLETIONS, { prompt: "abcd", max_tokens: 3 }, { "x-request-id": "trace-7" });
    expect([response.headers.get("x-request-id"), (await jsonOf(response)).id]).toEqual(["trace-7", "cmpl-trace-7"]);
    await until(() => expect(api.logLines).toHaveLength(1));
    expect(JSON.parse(api.logLines[0])).toMatchObject({
      id: "trace-7",
      route: COMPLETIONS,
      status: 200,
      promptTokens: 4,
      cachedTokens: 2,
      completionTokens: 3,
      finish: "length",
      queuedMs: 2,
      firstTokenMs: expect.any(Number),
      totalMs: expect.any(Number),
    });
  });

  test("never holds a prompt or a key, whatever goes wrong", async () => {
    const text = await loadFiles({}, { chatTemplate: "{{ raise_exception(messages[0].content) }}" });
    const api = await startApi({ text, apiKeys: ["SECRET-key"] });
    const headers = { authorization: "Bearer SECRET-key", "x-request-id": "<b>SECRET</b> \t" };
    await api.post(`${COMPLETIONS}?key=SECRET`, { prompt: "SECRET" }, headers);
    await api.post(COMPLETIONS, '{"prompt": SECRET}', headers);
    await api.post(COMPLETIONS, { prompt: "a", logit_bias: { SECRET: "" } }, headers);
    await api.post(CHAT, { messages: [{ ...HELLO[0], content: "SECRET" }] }, headers);
    await api.get("/SECRET", { "x-api-key": "SECRET-wrong" });
    vi.spyOn(api.engine, "generate").mockImplementation(() => JSON.parse("SECRET"));
    expect((await api.post(COMPLETIONS, { prompt: "a" }, headers)).status).toBe(500);
    await until(() => expect(api.logLines).toHaveLength(7));
    expect(api.logLines.join("")).not.toContain("SECRET");
  });
});
