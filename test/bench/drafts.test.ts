import { expect, test } from "vitest";
import { serve, writeQuickModel } from "../e2e/helpers.js";
import { spawnCli } from "../support/server.js";

test("bench drafts reports, for each task, what the server counted", async () => {
  const server = await serve(await writeQuickModel(), [
    "-sc",
    '{"method":"ngram","adaptive":false,"prompt_lookup_min":1}',
  ]);
  const bench = spawnCli(["bench", "drafts", "--url", server.url, "--repeats", "1", "--max-tokens", "60"]);
  expect(await bench.exited, bench.log()).toBe(0);
  const rows = bench
    .log()
    .trim()
    .split("\n")
    .slice(2)
    .map((line) => line.split("|").slice(2, -1).map(Number));
  const totals = [0, 1, 2].map((column) => rows.reduce((sum, row) => sum + row[column], 0));
  const series = ["generation_tokens", "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens"];
  expect(totals).toEqual(await Promise.all(series.map((name) => server.metric(`vllm:${name}_total`))));
  expect(rows.map((row) => row[3] > 0)).toEqual([true, true, true]);
  expect(totals[1]).toBeGreaterThan(0);
});
