import { UserError } from "../../errors.js";
import { TASKS } from "./tasks.js";

export interface DraftBenchOptions {
  url: string;
  apiKey?: string;
  maxTokens: number;
  repeats: number;
}

const SERIES = {
  replies: "request_decode_time_seconds_count",
  seconds: "request_decode_time_seconds_sum",
  tokens: "generation_tokens_total",
  drafted: "spec_decode_num_draft_tokens_total",
  accepted: "spec_decode_num_accepted_tokens_total",
};
type Counts = Record<keyof typeof SERIES, number>;

async function call({ url, apiKey }: DraftBenchOptions, path: string, body?: object): Promise<Response> {
  const headers = { "content-type": "application/json", ...(apiKey && { authorization: `Bearer ${apiKey}` }) };
  const request = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body) };
  const response = await fetch(new URL(path, url), request).catch((cause) => {
    throw new UserError(`Cannot reach ${url}: ${cause.cause?.message ?? cause.message}`, { cause });
  });
  if (response.ok) return response;
  throw new UserError(`HTTP ${response.status} from ${path}: ${(await response.text()).slice(0, 500)}`);
}

/** What the server has counted beyond `earlier`. */
async function readCounts(options: DraftBenchOptions, earlier?: Counts): Promise<Counts> {
  const lines = (await (await call(options, "/metrics")).text()).split("\n");
  const sumOf = (name: string): number =>
    lines
      .filter((line) => line.startsWith(`vllm:${name}{`))
      .reduce((sum, line) => sum + Number(line.split(" ").at(-1)), 0);
  const entries = Object.entries(SERIES).map(([key, name]) => [
    key,
    sumOf(name) - (earlier?.[key as keyof Counts] ?? 0),
  ]);
  return Object.fromEntries(entries);
}

/** One greedy stream at a time, timed from each reply's first token to its last by the server's own metrics. */
export async function runDraftBench(options: DraftBenchOptions): Promise<void> {
  const { data } = (await (await call(options, "/v1/models")).json()) as { data: { id: string }[] };
  const request = { model: data[0].id, temperature: 0, max_tokens: options.maxTokens };
  console.log("| Task | Tokens | Drafted | Accepted | tok/s |\n|---|--:|--:|--:|--:|");
  for (const [task, prompts] of Object.entries(TASKS)) {
    const runs: (Counts & { speed: number })[] = [];
    while (runs.length < options.repeats) {
      const earlier = await readCounts(options);
      for (const content of prompts) {
        await (
          await call(options, "/v1/chat/completions", { ...request, messages: [{ role: "user", content }] })
        ).text();
      }
      const counts = await readCounts(options, earlier);
      runs.push({ ...counts, speed: (counts.tokens - counts.replies) / counts.seconds });
    }
    const { tokens, drafted, accepted, speed } = runs.sort((a, b) => a.speed - b.speed)[runs.length >> 1];
    console.log(`| ${task} | ${tokens} | ${drafted} | ${accepted} | ${speed.toFixed(1)} |`);
  }
}
