import { readFileSync } from "node:fs";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { CompletionClient } from "../../../src/bench/serve/client.js";
import { benchCommand } from "../../../src/cli/bench.js";
import { listenOnLoopback } from "../../support/loopback.js";
import { scratchFolders } from "../../support/scratch-folders.js";

const newFolder = scratchFolders();
const TOKEN = 'data: {"choices":[{"text":"é"}],"usage":null}\n\n';
const usage = (tokens: number) => `data: {"choices":[],"usage":{"completion_tokens":${tokens}}}\n\ndata: [DONE]\n\n`;
const bench = (...args: string[]) => benchCommand().parseAsync(args, { from: "user" });
let folder: string;
let printed: string[];

async function startServer(reply = (response, body) => response.end(TOKEN.repeat(2) + usage(body.max_tokens))) {
  const bodies = [];
  const { url } = await listenOnLoopback(async (request, response) => {
    if (request.url === "/v1/models") return response.end('{"data":[{"id":"tiny"}]}');
    bodies.push(await json(request));
    reply(response, bodies.at(-1));
  });
  return { url, bodies };
}

beforeEach(() => {
  folder = newFolder();
  printed = [];
  for (const stream of ["log", "error"] as const)
    vi.spyOn(console, stream).mockImplementation((line) => printed.push(line));
});

afterEach(() => {
  vi.restoreAllMocks();
});

test("a sweep sends what was asked for, and counts tokens from usage", async () => {
  const { url, bodies } = await startServer();
  const saved = join(folder, "new", "run.json");
  const flags =
    '--users 1,4 --requests-per-user 3 --repeats 2 --input-length 20 --output-length 7 --vocabulary 99 --extra-body {"temperature":1}';
  await bench("serve", "--url", `${url}/v1/`, "--json", saved, ...flags.split(" "));

  expect(bodies).toHaveLength((1 + 4) * (1 + 3 * 2));
  expect(new Set(bodies.map(({ prompt }) => prompt.slice(0, 8).join())).size).toBe(bodies.length);
  for (const { prompt, ...fields } of bodies) {
    expect(prompt.filter((id) => Number.isInteger(id) && id >= 0 && id < 99)).toHaveLength(20);
    expect(fields).toEqual({
      model: "tiny",
      max_tokens: 7,
      temperature: 1,
      ignore_eos: true,
      stream: true,
      stream_options: { include_usage: true },
    });
  }
  const { points } = JSON.parse(readFileSync(saved, "utf8"));
  expect(points).toMatchObject([1, 4].map((users) => ({ users, outputTokensPerRequest: 7, repeats: [{}, {}] })));
  expect(printed).toContainEqual(
    expect.stringMatching(`^\\| +4 \\|.* ${points[1].totalTokensPerSecond.toFixed(1)} \\|$`),
  );
});

test("every user has a request open at once", async () => {
  const waiting = [];
  const { url, bodies } = await startServer((response, body) => {
    if (waiting.push(response) < 300) return;
    for (const held of waiting.splice(0)) held.end(TOKEN + usage(body.max_tokens));
  });
  await bench("serve", "--url", url, ..."--users 300 --repeats 1 --warm-up 0".split(" "));
  expect(bodies).toHaveLength(600);
});

test("frames may be cut anywhere, and may have CRLF and comments", async () => {
  const bytes = Buffer.from(`: ping\n\n${TOKEN.repeat(3)}${usage(5)}`.replaceAll("\n", "\r\n"));
  const { url } = await startServer(async (response) => {
    for (let start = 0; start < bytes.length; start += 7)
      await sleep(1, response.write(bytes.subarray(start, start + 7)));
    response.end();
  });
  const client = new CompletionClient(url);
  const { arrivals, outputTokens } = await client.complete(Buffer.from("{}"));
  client.close();
  expect([arrivals.length, outputTokens]).toEqual([3, 5]);
});

test.each([
  ["HTTP 400 from /v1/completions: too long", (response) => response.writeHead(400).end("too long")],
  ["rank 1 died", (response) => response.end(`${TOKEN}data: {"error":{"message":"rank 1 died"}}\n\n`)],
  ["their count in `usage`", (response) => response.end(TOKEN)],
  ["aborted", (response) => response.write(TOKEN, () => response.destroy())],
])("a failed request stops the run: %s", async (message, reply) => {
  const { url } = await startServer(reply);
  await expect(bench("serve", "--url", url, "--users", "3")).rejects.toMatchObject({
    name: "UserError",
    message: expect.stringContaining(message),
  });
});

test("saved runs become the series of one plot, with labels as text", async () => {
  const { url } = await startServer();
  const runs = ["a", "b"].map((name) => join(folder, `${name}.json`));
  await bench("serve", "--url", url, "--users", "1,2,3", "--json", runs[0], "--label", "<script>");
  await bench("serve", "--url", url, "--users", "1,2", "--json", runs[1], "--output-length", "1");
  await bench("plot", ...runs, "--svg", join(folder, "plot.svg"));
  const svg = readFileSync(join(folder, "plot.svg"), "utf8");
  expect(svg.match(/<circle/g)).toHaveLength(2 * (3 + 2));
  expect(svg).toContain("&#60;script&#62; (128 tokens in, 128 out)");
  expect(svg).not.toMatch(/NaN|Infinity|undefined/);
  await expect(bench("plot", "package.json", "--svg", join(folder, "plot.svg"))).rejects.toThrow("not a run saved by");
});
