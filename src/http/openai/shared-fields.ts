/** The fields that completions and chat completions share. */

import type { FromSchema } from "json-schema-to-ts";
import { MAX_TOP_LOGPROBS } from "../../program/step-layout.js";
import { badField } from "../errors.js";
import { FLAG, OPTIONAL_FLAG } from "../field-types.js";
import type { PromptOptions, Task } from "../generation/task.js";
import { LIMITS } from "../limits.js";
import { readSamplingFields, SAMPLING_FIELDS, type SamplingTask } from "../sampling-fields.js";
import type { Service } from "../service.js";
import { STRUCTURED_FIELDS } from "../structured/fields.js";

export const TOP_COUNT = { type: "integer", minimum: 0, maximum: MAX_TOP_LOGPROBS } as const;

export const SHARED_FIELDS = {
  ...SAMPLING_FIELDS,
  ...STRUCTURED_FIELDS,
  stream_options: {
    type: "object",
    properties: { include_usage: OPTIONAL_FLAG, continuous_usage_stats: OPTIONAL_FLAG },
  },
  n: { type: "integer", minimum: 1, maximum: LIMITS.choices },
  best_of: { type: "integer", description: "Only a value equal to n is supported." },
  add_special_tokens: FLAG,
  truncate_prompt_tokens: { type: "integer", minimum: -1, description: "-1 keeps as many as fit." },
  echo: FLAG,
  prompt_logprobs: TOP_COUNT,
  return_token_ids: FLAG,
  return_tokens_as_token_ids: FLAG,
} as const;

export type SharedBody = FromSchema<{ type: "object"; properties: typeof SHARED_FIELDS }>;

export function readSharedFields(body: SharedBody, service: Service): SamplingTask & Pick<Task, "promptLogprobs"> {
  const { n: choices = 1 } = body;
  if ((body.best_of ?? choices) !== choices) throw badField("best_of", "is supported only when equal to n");
  if (body.stream && body.prompt_logprobs !== undefined) throw badField("prompt_logprobs", "cannot be streamed");
  return { ...readSamplingFields(body, service), choices, promptLogprobs: body.prompt_logprobs };
}

export function readPromptOptions(body: SharedBody, defaults: PromptOptions): PromptOptions {
  const truncate = body.truncate_prompt_tokens;
  if (truncate === 0) throw badField("truncate_prompt_tokens", "must be -1 or at least 1");
  return {
    field: defaults.field,
    addSpecialTokens: body.add_special_tokens ?? defaults.addSpecialTokens,
    truncate: truncate === -1 ? "fit" : truncate,
  };
}
