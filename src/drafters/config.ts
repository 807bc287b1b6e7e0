import { Config } from "../checkpoint/config.js";
import type { JsonObject } from "../checkpoint/json.js";
import type { DraftOptions } from "../engine/draft-policy.js";
import { LONGEST_MATCH } from "../program/ops.js";
import { MAX_DRAFTS } from "../program/step-layout.js";

export type DraftMethod = "ngram" | "draft_model" | "eagle3" | "mtp";

export interface Speculation extends Omit<DraftOptions, "recurrent" | "freeRows"> {
  method: DraftMethod;
  /** Quantise the drafter's 16-bit linears to FP8 while loading. */
  quantize: boolean;
}

/** What --speculative-config asks for. It is empty if that is no speculation. */
export interface SpeculativeConfig {
  speculation?: Speculation;
  /** A folder or hub id, for a draft model or an EAGLE-3 head. */
  model?: string;
  revision?: string;
}

const METHODS: Readonly<Record<string, DraftMethod | undefined>> = {
  ngram: "ngram",
  ngram_gpu: "ngram",
  draft_model: "draft_model",
  eagle3: "eagle3",
  mtp: "mtp",
  deepseek_mtp: "mtp",
  qwen3_next_mtp: "mtp",
  qwen3_5_mtp: "mtp",
  none: undefined,
};

const KEYS = [
  ...["method", "model", "revision", "quantization", "num_speculative_tokens", "disable_by_batch_size"],
  ...["prompt_lookup_min", "prompt_lookup_max", "adaptive"],
];
/** Common in vLLM's command lines, and without a counterpart here. */
const IGNORED_KEYS = ["draft_tensor_parallel_size", "max_model_len", "enforce_eager", "disable_padded_drafter_batch"];

const LOOKUP_NAMES = ["ngram", "[ngram]"];
const LEAST_MATCH = 2;
const MODEL_DRAFTS = 4;

/** As vLLM does, from the model's name. */
function guessMethod(model: string | undefined): string | undefined {
  if (model === undefined) return undefined;
  if (LOOKUP_NAMES.includes(model)) return "ngram";
  return /eagle-?3/i.test(model) ? "eagle3" : "draft_model";
}

/** As in vLLM, either bound stands for both. The upper one does nothing more: a longer match always wins. */
function readLeastMatch(config: Config): number {
  const most = config.count("prompt_lookup_max", config.count("prompt_lookup_min", LEAST_MATCH));
  return Math.min(config.count("prompt_lookup_min", most, { most }), LONGEST_MATCH);
}

export function readSpeculativeConfig(values: JsonObject): SpeculativeConfig {
  const config = new Config(values, "", "--speculative-config");
  const unknown = config.keys().find((key) => !KEYS.includes(key) && !IGNORED_KEYS.includes(key));
  if (unknown !== undefined) throw config.error(unknown, `is not supported (supported: ${KEYS.join(", ")})`);
  const [model, revision] = ["model", "revision"].map((key) => (config.has(key) ? config.text(key) : undefined));
  const method = config.lookUp("method", METHODS, guessMethod(model));
  if (method === undefined) return {};
  const looksUp = method === "ngram";
  const most = config.count("num_speculative_tokens", looksUp ? MAX_DRAFTS : MODEL_DRAFTS, {
    least: 0,
    most: MAX_DRAFTS,
  });
  if (most === 0) return {};
  const speculation = {
    method,
    quantize: config.has("quantization") && config.choice("quantization", ["fp8"]) === "fp8",
    most,
    adaptive: config.flag("adaptive", true),
    mostLoad: config.has("disable_by_batch_size") ? config.count("disable_by_batch_size") : undefined,
    leastMatch: looksUp ? readLeastMatch(config) : undefined,
  };
  return looksUp || method === "mtp" ? { speculation } : { speculation, model: config.text("model"), revision };
}
