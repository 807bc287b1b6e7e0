import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { expect, test } from "vitest";
import type { RequestFigures } from "../../../src/bench/serve/requests.js";
import { scratchFolder, serve, writeQuickModel } from "../../e2e/helpers.js";
import { spawnCli } from "../../support/server.js";

test("bench requests times each route, and goes on past a case that the server refuses", async () => {
  const server = await serve(await writeQuickModel(), ["--load-format", "dummy", "--hf-overrides.vocab_size", "30000"]);
  const json = join(scratchFolder(), "requests.json");
  const filter = ", 1 stream|Chat, 100 streams|Prompt of 100,000|Known schema, 1 at|Turn 20 |Tokenize 10,";
  const flags = ["--filter", filter, "--repeats", "2", "--output-length", "3", "--json", json];
  const bench = spawnCli(["bench", "requests", "--url", server.url, ...flags]);
  expect(await bench.exited, bench.log()).toBe(0);
  expect(bench.log()).toMatch(/Prompt of 100,000: HTTP 400 .* maximum context length/);

  const results: RequestFigures[] = JSON.parse(await readFile(json, "utf8")).results;
  expect(Object.fromEntries(results.map(({ name, outputTokens }) => [name, outputTokens]))).toEqual({
    "Completions, 1 stream": 3,
    "Chat, 1 stream": 3,
    "Chat, 100 streams": 300,
    "Responses, 1 stream": 3,
    "Messages, 1 stream": 3,
    "Known schema, 1 at once": 3,
    "Turn 20 of a chat": 3,
    "Tokenize 10,000": 0,
  });
  expect(results[0]).toMatchObject({ promptTokens: 8, cachedTokens: 0, steps: 3 });
  const { promptTokens = 0, cachedTokens = 0 } = results[6];
  expect(cachedTokens / promptTokens).toBeGreaterThan(0.9);
  for (const { firstMs, totalMs } of results) expect(firstMs).toSatisfy((ms) => ms > 0 && ms <= totalMs);
});
