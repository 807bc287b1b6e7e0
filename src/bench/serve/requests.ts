import { type Column, pickCases, saveJson, startTable } from "../report.js";
import { type CompletionClient, Refusal, type ServerOptions, withClient } from "./client.js";
import { quantile } from "./figures.js";
import { REQUEST_CASES, type RequestCase } from "./request-cases.js";

export interface RequestBenchOptions extends ServerOptions {
  model?: string;
  filter?: RegExp;
  outputLength: number;
  repeats: number;
  json?: string;
}

const COUNTERS = {
  promptTokens: "vllm:prompt_tokens_total",
  cachedTokens: "vllm:prefix_cache_hits_total",
  outputTokens: "vllm:generation_tokens_total",
  steps: "octavo:step_seconds_count",
  rows: "vllm:iteration_tokens_total_sum",
  deviceSeconds: "octavo:step_seconds_sum",
  bytesRead: "octavo:memory_read_bytes_total",
};

/** What comes from the server's metrics is absent if it has no such series. */
export interface RequestFigures extends Partial<Record<keyof typeof COUNTERS, number>> {
  name: string;
  /** Until the first byte of the median reply's body. */
  firstMs: number;
  /** Until the last byte of all. */
  totalMs: number;
  residentBytes?: number;
}

const scaled = (value: number | undefined, factor: number, decimals: number): string | undefined =>
  value === undefined ? undefined : (value * factor).toFixed(decimals);

const COLUMNS: Column<RequestFigures>[] = [
  ["Prompt", ({ promptTokens }) => promptTokens?.toString()],
  ["Cached", ({ cachedTokens }) => cachedTokens?.toString()],
  ["Output", ({ outputTokens }) => outputTokens?.toString()],
  ["First ms", ({ firstMs }) => firstMs.toFixed(1)],
  ["Total ms", ({ totalMs }) => totalMs.toFixed(1)],
  ["Device ms", ({ deviceSeconds }) => scaled(deviceSeconds, 1000, 1)],
  ["Steps", ({ steps }) => steps?.toString()],
  ["Rows", ({ rows }) => rows?.toString()],
  ["Read GB", ({ bytesRead }) => scaled(bytesRead, 1e-9, 1)],
  ["Memory MB", ({ residentBytes }) => scaled(residentBytes, 1e-6, 0)],
];

/** Reads a reply to its end, and gives the time of its first byte. */
async function exchange(client: CompletionClient, path: string, body: Buffer): Promise<number> {
  let firstAt: number | undefined;
  for await (const chunk of await client.send(path, body)) {
    firstAt ??= performance.now();
    if (chunk.includes('"error":{')) throw new Error(`a stream ended in an error: ${chunk.subarray(-500)}`);
  }
  return firstAt ?? performance.now();
}

async function measureOnce(
  client: CompletionClient,
  { name, path, make }: RequestCase,
  fields: object,
): Promise<RequestFigures> {
  const encode = (body: object): Buffer => Buffer.from(JSON.stringify({ ...fields, ...body }));
  const readMetrics = (): Promise<Map<string, number>> => client.metrics().catch(() => new Map());
  const { earlier, rival, bodies } = make();
  if (earlier) await exchange(client, path, encode(earlier));
  const encoded = bodies.map(encode);
  const before = await readMetrics();
  const rivalReply = rival && (await client.send(path, encode(rival)));
  const start = performance.now();
  const firstBytes = await Promise.all(encoded.map((body) => exchange(client, path, body)));
  const totalMs = performance.now() - start;
  rivalReply?.destroy();
  const after = await readMetrics();
  const counts = Object.entries(COUNTERS)
    .filter(([, series]) => after.has(series))
    .map(([key, series]) => [key, (after.get(series) as number) - (before.get(series) ?? 0)]);
  const firstMs = quantile(new Float64Array(firstBytes).sort(), 0.5) - start;
  const residentBytes = after.get("process_resident_memory_bytes");
  return { name, firstMs, totalMs, residentBytes, ...Object.fromEntries(counts) };
}

/** A case that the server refuses, for a route that it lacks or a context too short, is named and left out. */
export async function runRequestBench(options: RequestBenchOptions): Promise<void> {
  const cases = pickCases(REQUEST_CASES, options.filter);
  await withClient(options, async (client) => {
    const model = options.model ?? (await client.firstModel());
    const lengths = { max_tokens: options.outputLength, max_output_tokens: options.outputLength };
    const fields = { model, ...lengths, temperature: 0, ignore_eos: true };
    const printRow = startTable(
      cases.map(({ name }) => name),
      COLUMNS,
    );
    const results: RequestFigures[] = [];
    for (const each of cases) {
      const repeats: RequestFigures[] = [];
      try {
        while (repeats.length < options.repeats) repeats.push(await measureOnce(client, each, fields));
      } catch (error) {
        if (!(error instanceof Refusal)) throw error;
        console.error(`${each.name}: ${error.message}`);
        continue;
      }
      const median = repeats.sort((a, b) => a.totalMs - b.totalMs)[(repeats.length - 1) >> 1];
      results.push(median);
      printRow(median);
      if (options.json) await saveJson(options.json, { model, results });
    }
  });
}
