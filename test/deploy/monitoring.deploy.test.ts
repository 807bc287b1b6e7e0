import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { type AddressInfo, createServer } from "node:net";
import { join } from "node:path";
import { afterAll, beforeAll, describe, expect, test, vi } from "vitest";
import { parse, stringify } from "yaml";
import { writeTestCheckpoint } from "../support/checkpoints.js";
import { scratchFolders } from "../support/scratch-folders.js";
import { type Server, spawnCli, startServer } from "../support/server.js";
import { run } from "./support.js";

const CONFIG = "deploy/prometheus/prometheus.yml";
const dashboard = JSON.parse(readFileSync("deploy/grafana/octavo.json", "utf8"));
const { rules } = parse(readFileSync("deploy/prometheus/alerts.yml", "utf8")).groups[0];
const PATIENCE = { timeout: 60_000, interval: 500 };

test("promtool accepts the config and its rules", async () => {
  expect(await run("promtool", ["check", "config", CONFIG])).toContain(`${rules.length} rules found`);
});

test("each alert fires when it should, and only then", async () => {
  expect(await run("promtool", ["test", "rules", "test/deploy/alerts.test.yml"])).toContain("SUCCESS");
});

describe("in a Prometheus that scraped a server under load", () => {
  const scratch = scratchFolders()();
  let server: Server;
  let prometheus: ChildProcess;
  let address: string;

  async function query(expression: string): Promise<number[]> {
    const reply = await (await fetch(`http://${address}/api/v1/query?query=${encodeURIComponent(expression)}`)).json();
    expect(reply.error).toBeUndefined();
    return reply.data.result.map(({ value }) => Number(value[1]));
  }

  async function startPrometheus() {
    const probe = createServer().listen(0, "127.0.0.1");
    await once(probe, "listening");
    address = `127.0.0.1:${(probe.address() as AddressInfo).port}`;
    await once(probe.close(), "close");
    const [job] = parse(readFileSync(CONFIG, "utf8")).scrape_configs;
    const scrape = { ...job, scrape_interval: "1s", static_configs: [{ targets: [new URL(server.url).host] }] };
    writeFileSync(join(scratch, "prometheus.yml"), stringify({ scrape_configs: [scrape] }));
    const args = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", `--web.listen-address=${address}`];
    prometheus = spawn("prometheus", args, { cwd: scratch, stdio: "ignore" });
    await vi.waitFor(async () => expect(await query("up")).toEqual([1]), PATIENCE);
  }

  async function applyLoad() {
    const load = "--users 1,8 --input-length 40 --output-length 16 --vocabulary 256".split(" ");
    const bench = spawnCli(["bench", "serve", "--url", server.url, ...load]);
    expect(await bench.exited, bench.log()).toBe(0);
    const generated = await server.metric("vllm:generation_tokens_total");
    await vi.waitFor(async () => expect(await query("vllm:generation_tokens_total")).toEqual([generated]), PATIENCE);
  }

  beforeAll(async () => {
    mkdirSync(join(scratch, "model"));
    await writeTestCheckpoint(join(scratch, "model"), { architecture: "llama", format: "channel" });
    server = await startServer([join(scratch, "model"), "--device=cpu", "--served-model-name=tiny"]);
    await startPrometheus();
    // Twice, since a rate needs two samples and some series begin with the first request.
    await applyLoad();
    await applyLoad();
  });

  afterAll(async () => {
    await server?.stop();
    if (prometheus?.kill("SIGKILL")) await once(prometheus, "exit");
  });

  const targets = dashboard.panels.flatMap(({ title, targets = [] }) =>
    targets.map((target) => ({ title, ...target })),
  );
  test.each(targets)("the panel $title has data for $legendFormat", async ({ expr }) => {
    const values = await query(expr.replaceAll("$model", "tiny").replaceAll("$__rate_interval", "5m"));
    expect(values).not.toEqual([]);
    expect(values.filter((value) => !Number.isFinite(value))).toEqual([]);
  });

  test.each(rules)("the series that $alert reads exist", async ({ expr }) => {
    const [, measured] = /^(.*) (?:==|>=|>) [\d.]+\s*$/s.exec(expr) ?? [];
    expect(await query(measured)).toEqual([expect.any(Number)]);
  });
});
