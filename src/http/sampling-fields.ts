/** The fields that steer generation in every protocol. Most are vLLM's extensions in some of them. */

import type { FromSchema } from "json-schema-to-ts";
import { SAMPLING_RANGES } from "../text/sampling-defaults.js";
import { isEmpty, never, type UnsupportedFields } from "./body-reader.js";
import { badField } from "./errors.js";
import { REQUEST_ID } from "./exchange.js";
import { FLAG, TEXT } from "./field-types.js";
import { checkTokens } from "./generation/prompts.js";
import type { Task } from "./generation/task.js";
import { LIMITS } from "./limits.js";
import type { Service } from "./service.js";

const PENALTY = { type: "number", minimum: -2, maximum: 2 } as const;
const TOKEN_LIST = { type: "array", maxItems: LIMITS.tokenList, items: { type: "integer" } } as const;
const STOP_LENGTH = { minLength: 1, maxLength: LIMITS.stopStringLength } as const;

export const SAMPLING_FIELDS = {
  model: TEXT,
  stream: FLAG,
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
  cache_salt: { type: "string", minLength: 1, maxLength: LIMITS.cacheSaltLength },
  request_id: { type: "string", pattern: REQUEST_ID.source },
} as const;

type SamplingBody = FromSchema<{ type: "object"; properties: typeof SAMPLING_FIELDS }>;

export const UNSUPPORTED_SAMPLING: UnsupportedFields = {
  structural_tag: never,
  thinking_token_budget: never,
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

export type SamplingTask = Omit<Task, "sources" | "promptOptions" | "defaultMaxTokens">;

export function readSamplingFields(body: SamplingBody, service: Service): SamplingTask {
  const { vocabularySize } = service.engine.info;
  const { min_tokens: minTokens = 0, stop_token_ids: stopTokens = [] } = body;
  const stopStrings = [body.stop ?? []].flat();
  if (stopStrings.some((stop) => /\p{Surrogate}/u.test(stop))) throw badField("stop", "holds half a surrogate pair");
  checkTokens(stopTokens, vocabularySize, "stop_token_ids");
  const endTokens = body.ignore_eos ? [] : service.text.endTokens;
  const sampling = readSampling(body, service);
  const stops = (token: number): boolean => stopTokens.includes(token) || endTokens.includes(token);
  if (minTokens > 0 && sampling.allowedTokens?.every(stops)) {
    throw badField("allowed_token_ids", "holds only stop tokens, which min_tokens forbids");
  }
  return {
    choices: 1,
    minTokens,
    seed: body.seed === undefined || body.seed === -1 ? undefined : BigInt(body.seed),
    sampling,
    stopStrings,
    stopTokens,
    endTokens,
    keepStop: body.include_stop_str_in_output ?? false,
    skipSpecialTokens: body.skip_special_tokens ?? true,
    cacheSalt: body.cache_salt,
  };
}

function readSampling(body: SamplingBody, { engine, text }: Service): Task["sampling"] {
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
