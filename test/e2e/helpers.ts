import { EventEmitter, once } from "node:events";
import { expect, onTestFinished } from "vitest";
import type { CudaCard } from "../../src/program/addon.js";
import { type TestCheckpointOptions, writeTestCheckpoint } from "../support/checkpoints.js";
import { scratchFolders } from "../support/scratch-folders.js";
import { type Server, type ServerOptions, startServer } from "../support/server.js";

/** Only a hang reaches this. */
export const PATIENCE = { timeout: 60_000, interval: 25 };

export const scratchFolder = scratchFolders();

/** One narrow layer with a sliding window: long sequences cost almost nothing. */
export async function writeQuickModel(options: Partial<TestCheckpointOptions> = {}) {
  const config = {
    hidden_size: 64,
    intermediate_size: 64,
    num_hidden_layers: 1,
    num_attention_heads: 4,
    max_position_embeddings: 32_768,
  };
  return (await writeTestCheckpoint(scratchFolder(), { architecture: "mistral", format: "bf16", config, ...options }))
    .folder;
}

export const ON_CPU = ["--device", "cpu", "--threads", "1"];

/** A server named "test" that ends with the current test. */
export async function serve(folder: string, flags: string[] = [], options?: ServerOptions) {
  const server = await startServer([folder, "--served-model-name", "test", ...ON_CPU, ...flags], options);
  onTestFinished(server.stop);
  return server;
}

export interface Sabotage {
  /** Each step takes at least this long. */
  stepMs?: number;
  /** Strikes at the rank's next run once the file `trigger` exists. SIGUSR2 terminates that rank's thread instead. */
  fault?: { rank: number; kind?: "throw" | "exit" | "spin" | "block"; trigger?: string; pipe?: string };
  /** Cards to pretend to have. */
  cards?: CudaCard[];
}

export function sabotage(settings: Sabotage, env: ServerOptions["env"] = {}): ServerOptions {
  const NODE_OPTIONS = `--import=${new URL("./saboteur.mjs", import.meta.url)}`;
  return { env: { ...env, NODE_OPTIONS, SABOTAGE: JSON.stringify(settings) } };
}

/** Byte tokens. Prompts with different `variant`s differ from their first token on. */
export const promptOf = (length: number, variant = 0) =>
  Array.from({ length }, (_, i) => (variant + i * (i + variant + 7) + (i >> 5)) % 251);

/** A greedy completion of exactly `max_tokens` tokens, with any other fields. */
export const greedy = (prompt: number[], max_tokens: number, rest: object = {}) => ({
  model: "test",
  prompt,
  max_tokens,
  temperature: 0,
  ignore_eos: true,
  ...rest,
});

/** Starts a stream and resolves at its first token. `text` resolves at its end, or rejects with its error frame. */
export async function openStream(server: Server, request: ReturnType<typeof greedy>) {
  const stream = await server.client.completions.create({ ...request, stream: true });
  const progress = new EventEmitter();
  const text = (async () => {
    let joined = "";
    for await (const chunk of stream) {
      joined += chunk.choices[0].text;
      progress.emit("token");
    }
    return joined;
  })();
  await Promise.race([once(progress, "token"), text]);
  return { text };
}

export async function expectIdle(server: Server) {
  const gauges = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"];
  await expect
    .poll(() => Promise.all(gauges.map((name) => server.metric(`vllm:${name}`))), PATIENCE)
    .toEqual([0, 0, 0]);
}
