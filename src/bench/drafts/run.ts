import { text } from "node:stream/consumers";
import { type CompletionClient, type ServerOptions, withClient } from "../serve/client.js";
import { TASKS } from "./tasks.js";

export interface DraftBenchOptions extends ServerOptions {
  maxTokens: number;
  repeats: number;
}

interface DraftFigures {
  tokens: number;
  drafted: number;
  accepted: number;
  speed: number;
}

/** One stream at a time, timed from each reply's first token to its last by the server's own metrics. */
async function measure(client: CompletionClient, request: object, prompts: readonly string[]): Promise<DraftFigures> {
  const before = await client.metrics();
  for (const content of prompts) {
    const body = JSON.stringify({ ...request, messages: [{ role: "user", content }] });
    await text(await client.send("/v1/chat/completions", Buffer.from(body)));
  }
  const after = await client.metrics();
  const count = (name: string): number => (after.get(`vllm:${name}`) ?? 0) - (before.get(`vllm:${name}`) ?? 0);
  const tokens = count("generation_tokens_total");
  return {
    tokens,
    drafted: count("spec_decode_num_draft_tokens_total"),
    accepted: count("spec_decode_num_accepted_tokens_total"),
    speed: (tokens - prompts.length) / count("request_decode_time_seconds_sum"),
  };
}

export function runDraftBench(options: DraftBenchOptions): Promise<void> {
  return withClient(options, async (client) => {
    const request = { model: await client.firstModel(), temperature: 0, max_tokens: options.maxTokens };
    console.log("| Task | Tokens | Drafted | Accepted | tok/s |\n|---|--:|--:|--:|--:|");
    for (const [task, prompts] of Object.entries(TASKS)) {
      const runs: DraftFigures[] = [];
      while (runs.length < options.repeats) runs.push(await measure(client, request, prompts));
      const { tokens, drafted, accepted, speed } = runs.sort((a, b) => a.speed - b.speed)[runs.length >> 1];
      console.log(`| ${task} | ${tokens} | ${drafted} | ${accepted} | ${speed.toFixed(1)} |`);
    }
  });
}
