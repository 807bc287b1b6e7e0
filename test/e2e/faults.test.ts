import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { describe, expect, test } from "vitest";
import { type Server, spawnCli } from "../support/server.js";
import {
  greedy,
  ON_CPU,
  openStream,
  PATIENCE,
  promptOf,
  sabotage,
  scratchFolder,
  serve,
  writeQuickModel,
} from "./helpers.js";

const folder = await writeQuickModel();
const scratch = scratchFolder();
const pipe = join(scratch, "pipe");
execFileSync("mkfifo", [pipe]);

const health = async (server: Server) => (await fetch(`${server.url}/health`)).status;
const endless = greedy(promptOf(4), 20_000);

async function expectFailure(server: Server, rank: number, cause: string) {
  await expect.poll(() => health(server), PATIENCE).toBe(503);
  expect((await server.post("/v1/completions", endless)).status).toBe(503);
  expect(await server.exited).toBe(1);
  expect(server.log().match(/Rank \d+ failed: .*/g)).toEqual([
    expect.stringMatching(`^Rank ${rank} failed: .*${cause}`),
  ]);
}

describe("a rank's fault fails open requests and /health, is named in the log, and ends the process", () => {
  test.each([
    { ranks: 2, rank: 1, kind: "throw", cause: "injected fault" },
    { ranks: 2, rank: 0, kind: "exit", cause: "exited" },
    { ranks: 2, rank: 0, kind: "spin", cause: "within 3 s\\." },
    { ranks: 3, rank: 2, kind: "block", cause: "within 3 s\\." },
  ] as const)("$kind on rank $rank of $ranks", async ({ ranks, rank, kind, cause }) => {
    const trigger = join(scratch, kind);
    const flags = ["-tp", `${ranks}`, "--step-timeout", "3", "--max-num-seqs", "1"];
    const server = await serve(folder, flags, sabotage({ stepMs: 10, fault: { rank, kind, trigger, pipe } }));
    const stream = await openStream(server, endless);
    const queued = server.post("/v1/completions", endless);
    await expect.poll(() => server.metric("vllm:num_requests_waiting"), PATIENCE).toBe(1);

    writeFileSync(trigger, "");
    await expect(stream.text).rejects.toThrow(`rank ${rank} failed`);
    expect((await queued).status).toBe(500);
    await expectFailure(server, rank, cause);
  });

  test("a thread that is killed while idle", async () => {
    const server = await serve(folder, ["-tp", "2"], sabotage({ fault: { rank: 1 } }));
    server.process.kill("SIGUSR2");
    await expectFailure(server, 1, "exited");
  });
});

test("a rank that fails while loading stops the start", async () => {
  const fault = { rank: 1, kind: "throw", trigger: pipe } as const;
  const cli = spawnCli(["serve", folder, ...ON_CPU, "--port", "0", "-tp", "2"], sabotage({ fault }));
  expect(await cli.exited).toBe(1);
  expect(cli.log()).toContain("Rank 1 could not start: injected fault");
});

test("neither idle time, a long prefill nor a suspended process counts as a hang", async () => {
  const flags = ["-tp", "2", "--step-timeout", "2", "--max-num-batched-tokens", "4"];
  const server = await serve(folder, flags, sabotage({ stepMs: 50 }));
  await setTimeout(2500);
  const reply = server.post("/v1/completions", greedy(promptOf(4 * 60), 1));
  await expect.poll(() => server.metric("vllm:num_requests_running"), PATIENCE).toBe(1);
  server.process.kill("SIGSTOP");
  await setTimeout(2500);
  server.process.kill("SIGCONT");
  expect([(await reply).status, await health(server)]).toEqual([200, 200]);
});

describe("stopping", () => {
  test("SIGTERM refuses new work, lets a stream finish, and exits 0", async () => {
    const server = await serve(folder, ["-tp", "2"], sabotage({ stepMs: 20 }));
    const request = greedy(promptOf(4), 150, { allowed_token_ids: [97, 98] });
    const stream = await openStream(server, request);
    server.process.kill("SIGTERM");
    await expect.poll(() => health(server), PATIENCE).toBe(503);
    expect((await server.post("/v1/completions", request)).status).toBe(503);
    expect(await stream.text).toMatch(/^[ab]{150}$/);
    expect(await server.exited).toBe(0);
  });

  test.each([
    ["--shutdown-timeout passes", "0.2", 1],
    ["a second SIGINT comes", "1000", 2],
  ])("a stream gets an error when %s", async (_, timeout, signals) => {
    const server = await serve(folder, ["--shutdown-timeout", timeout], sabotage({ stepMs: 20 }));
    const stream = await openStream(server, endless);
    server.process.kill("SIGINT");
    const repeats = setInterval(() => signals > 1 && server.process.kill("SIGINT"), 300);
    await expect(stream.text.finally(() => clearInterval(repeats))).rejects.toThrow("shutting down");
    expect(await server.exited).toBe(0);
  });

  test("nothing outlives SIGKILL, and the port can be served again", async () => {
    const server = await serve(folder, ["-tp", "2"], sabotage({ stepMs: 20 }));
    const stream = await openStream(server, endless);
    server.process.kill("SIGKILL");
    await expect(stream.text).rejects.toThrow();
    // This waits for the output pipes to close, which any surviving child would hold open.
    expect(await server.exited).toBe("SIGKILL");
    expect(await health(await serve(folder, ["--port", new URL(server.url).port]))).toBe(200);
  });
});
