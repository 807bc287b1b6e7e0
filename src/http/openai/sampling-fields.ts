/** The fields that completions and chat completions share. */

import type { FromSchema } from "json-schema-to-ts";
import { MAX_TOP_LOGPROBS } from "../../program/step-layout.js";
import { SAMPLING_RANGES } from "../../text/sampling-defaults.js";
import type { UnsupportedFields } from "../body-reader.js";
import { badField } from "../errors.js";
import { REQUEST_ID } from "../exchange.js";
import { checkTokens } from "../generation/prompts.js";
import type { PromptOptions, Task } from "../generation/task.js";
import { LIMITS } from "../limits.js";
import type { Service } from "../service.js";

export const FLAG = { type: "boolean" } as const;
export const TOP_COUNT = { type: "integer", minimum: 0, maximum: MAX_TOP_LOGPROBS } as const;
const OPTIONAL_FLAG = { type: ["boolean", "null"] } as const;
const PENALTY = { type: "number", minimum: -2, maximum: 2 } as const;
const TOKEN_LIST = { type: "array", maxItems: LIMITS.tokenList, items: { type: "integer" } } as const;
const STOP_LENGTH = { minLength: 1, maxLength: LIMITS.stopStringLength } as const;

export const SHARED_FIELDS = {
  model: { type: "string" },
  stream: FLAG,
  stream_options: {
    type: "object",
    properties: { include_usage: OPTIONAL_FLAG, continuous_usage_stats: OPTIONAL_FLAG },
  },
  n: { type: "integer", minimum: 1, maximum: LIMITS.choices },
  best_of: { type: "integer", description: "Only a value equal to n is supported." },
  min_tokens: { type: "integer", minimum: 0 },
  ...SAMPLING_RANGES,
  presence_penalty: PENALTY,
  frequency_penalty: PENALTY,
  seed: { type: "integer", minimum: -(2 ** 63), maximum: 2 ** 64, description: "-1 is a random seed." },
  logit_bias: { type: "object", maxProperties: LIMITS.tokenList, additionalProperties: { type: "number" } },
  allowed_token_ids: { ...TOKEN_LIST, minItems: 1 },
  stop: {
    type: ["string", "array"],
    ...STOP_LENGTH,
    maxItems: LIMITS.stopStrings,
    items: { type: "string", ...STOP_LENGTH },
  },
  stop_token_ids: TOKEN_LIST,
  ignore_eos: FLAG,
  include_stop_str_in_output: FLAG,
  skip_special_tokens: FLAG,
  add_special_tokens: FLAG,
  truncate_prompt_tokens: { type: "integer", minimum: -1, description: "-1 keeps as many as fit." },
  echo: FLAG,
  prompt_logprobs: TOP_COUNT,
  return_token_ids: FLAG,
  return_tokens_as_token_ids: FLAG,
  cache_salt: { type: "string", minLength: 1, maxLength: LIMITS.cacheSaltLength },
  request_id: { type: "string", pattern: REQUEST_ID.source },
} as const;

export type SharedBody = FromSchema<{ type: "object"; properties: typeof SHARED_FIELDS }>;

export const never = (): boolean => false;
export const isEmpty = (value: unknown): boolean => value === "" || (Array.isArray(value) && value.length === 0);

export const UNSUPPORTED_SAMPLING: UnsupportedFields = {
  response_format: (format) => (format as { type?: unknown }).type === "text",
  structured_outputs: never,
  structural_tag: never,
  guided_json: never,
  guided_regex: never,
  guided_choice: never,
  guided_grammar: never,
  bad_words: isEmpty,
  logits_processors: isEmpty,
  logprob_token_ids: isEmpty,
  use_beam_search: (wanted) => wanted === false,
  truncation_side: (side) => side === "left",
};

/** Below this, dividing logits by the temperature could overflow, and the draw is the likeliest token anyway. */
const GREEDY_TEMPERATURE = 1e-5;
/** Keeps the likeliest token alone, and is still above zero as an f32. */
const SMALLEST_TOP_P = 1e-9;
const MAX_BIAS = 100;

type SharedTask = Omit<Task, "sources" | "promptOptions" | "maxTokens" | "defaultMaxTokens" | "logprobs">;

export function readSharedFields(body: SharedBody, service: Service): SharedTask {
  const { vocabularySize } = service.engine.info;
  const { n: choices = 1, min_tokens: minTokens = 0, stop_token_ids: stopTokens = [] } = body;
  if ((body.best_of ?? choices) !== choices) throw badField("best_of", "is supported only when equal to n");
  if (body.stream && body.prompt_logprobs !== undefined) throw badField("prompt_logprobs", "cannot be streamed");
  const stopStrings = [body.stop ?? []].flat();
  if (stopStrings.some((stop) => /\p{Surrogate}/u.test(stop))) throw badField("stop", "holds half a surrogate pair");
  checkTokens(stopTokens, vocabularySize, "stop_token_ids");
  const endTokens = body.ignore_eos ? [] : service.text.endTokens.filter((id) => id >= 0 && id < vocabularySize);
  const sampling = readSampling(body, service);
  const stops = (token: number): boolean => stopTokens.includes(token) || endTokens.includes(token);
  if (minTokens > 0 && sampling.allowedTokens?.every(stops)) {
    throw badField("allowed_token_ids", "holds only stop tokens, which min_tokens forbids");
  }
  return {
    choices,
    minTokens,
    seed: body.seed === undefined || body.seed === -1 ? undefined : BigInt(body.seed),
    sampling,
    stopStrings,
    stopTokens,
    endTokens,
    keepStop: body.include_stop_str_in_output ?? false,
    skipSpecialTokens: body.skip_special_tokens ?? true,
    promptLogprobs: body.prompt_logprobs,
    cacheSalt: body.cache_salt,
  };
}

export function readPromptOptions(body: SharedBody, field: string, addsSpecialTokens: boolean): PromptOptions {
  const truncate = body.truncate_prompt_tokens;
  if (truncate === 0) throw badField("truncate_prompt_tokens", "must be -1 or at least 1");
  return {
    field,
    addSpecialTokens: body.add_special_tokens ?? addsSpecialTokens,
    truncate: truncate === -1 ? "fit" : truncate,
  };
}

function readSampling(body: SharedBody, { engine, text }: Service): Task["sampling"] {
  const { vocabularySize } = engine.info;
  const defaults = text.samplingDefaults;
  const { temperature = defaults.temperature, top_k: topK = defaults.top_k, allowed_token_ids: allowed } = body;
  if (allowed) checkTokens(allowed, vocabularySize, "allowed_token_ids");
  const logitBias = new Map<number, number>();
  for (const [key, bias] of Object.entries(body.logit_bias ?? {})) {
    if (!/^-?\d+$/.test(key)) throw badField("logit_bias", "must have token ids as its keys");
    logitBias.set(Number(key), Math.max(-MAX_BIAS, Math.min(MAX_BIAS, bias)));
  }
  checkTokens([...logitBias.keys()], vocabularySize, "logit_bias");
  return {
    temperature: temperature < GREEDY_TEMPERATURE ? 0 : temperature,
    topP: Math.max(body.top_p ?? defaults.top_p, SMALLEST_TOP_P),
    topK: topK > 0 && topK < vocabularySize ? topK : 0,
    minP: body.min_p ?? defaults.min_p,
    repetitionPenalty: body.repetition_penalty ?? defaults.repetition_penalty,
    presencePenalty: body.presence_penalty ?? 0,
    frequencyPenalty: body.frequency_penalty ?? 0,
    logitBias,
    allowedTokens: allowed && [...new Set(allowed)],
  };
}
