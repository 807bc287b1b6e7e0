import type { Conversation } from "../../text/conversation.js";
import { PromptError } from "../../text/errors.js";
import { Pacer } from "../../text/pacing.js";
import { type Reasoning, reasoningAfter } from "../../text/reply/reasoning.js";
import type { ChatTemplate } from "../../text/template/chat-template.js";
import { ApiError, badField } from "../errors.js";
import type { Exchange } from "../exchange.js";
import { LIMITS } from "../limits.js";
import type { Service } from "../service.js";
import type { Prompt, PromptOptions, PromptSource, Task } from "./task.js";

/** One at a time, so that a large batch takes turns with other requests and stops when its client leaves. */
export async function readPrompts(service: Service, task: Task, exchange: Exchange): Promise<Prompt[]> {
  const { maxLogprobs = Infinity } = service;
  for (const [field, count = 0] of [
    ["logprobs", task.logprobs],
    ["prompt_logprobs", task.promptLogprobs],
  ] as const) {
    if (count > maxLogprobs)
      throw badField(field, `must not ask for more than ${maxLogprobs}, the server's --max-logprobs`);
  }
  const prompts: Prompt[] = [];
  const pacer = new Pacer();
  let promptTokens = 0;
  let logprobs = 0;
  for (const source of task.sources) {
    const prompt = await readPrompt(service, task, source, exchange);
    if (pacer.due) await pacer.pause();
    exchange.throwIfInterrupted();
    prompts.push(prompt);
    promptTokens += task.choices * prompt.tokens.length;
    if (promptTokens > LIMITS.promptTokens) {
      throw badField(task.promptOptions.field, `times n must not exceed ${LIMITS.promptTokens} tokens`);
    }
    logprobs += task.choices * prompt.tokens.length * ((task.promptLogprobs ?? -1) + 1);
    logprobs += task.choices * prompt.maxTokens * ((task.logprobs ?? -1) + 1);
    if (logprobs > LIMITS.logprobs) {
      throw badField("logprobs", `could exceed ${LIMITS.logprobs} entries; lower max_tokens, n or the batch size`);
    }
  }
  return prompts;
}

async function readPrompt(service: Service, task: Task, source: PromptSource, exchange: Exchange): Promise<Prompt> {
  const { maxModelLength: context, vocabularySize } = service.engine.info;
  const { field, truncate } = task.promptOptions;
  const { mostReplyTokens } = service.text;
  const reserved = Math.min(task.maxTokens?.count ?? 1, mostReplyTokens);
  const tooLong = (promptTokens: number | string, blamed: string): ApiError =>
    new ApiError(
      400,
      `This model's maximum context length is ${context} tokens. However, the request has ${promptTokens} in ` +
        `${field} and needs ${reserved} for the reply. Reduce ${blamed}.`,
      blamed,
    );

  const limit = truncate === undefined ? context : textTokenLimit(service);
  const options = { ...task.promptOptions, cacheSalt: task.cacheSalt };
  const { tokens: whole, reasoning } = await encodePrompt(service, source, options, limit, exchange);
  if (whole === undefined) throw tooLong(`more than ${limit}`, field);
  const kept = truncate === "fit" ? Math.max(1, context - reserved) : (truncate ?? whole.length);
  const tokens = kept < whole.length ? whole.slice(-kept) : whole;
  if (tokens.length === 0) throw badField(field, "must not be empty");
  checkTokens(tokens, vocabularySize, field);

  const room = context - tokens.length;
  if (room < reserved) throw tooLong(tokens.length, room > 0 && task.maxTokens ? task.maxTokens.field : field);
  const wanted = task.maxTokens?.count ?? Math.min(room, Math.max(task.defaultMaxTokens, task.minTokens));
  const maxTokens = Math.min(wanted, mostReplyTokens);
  if (task.minTokens > maxTokens) throw badField("min_tokens", `must not exceed the reply's ${maxTokens} tokens`);
  return { tokens, text: typeof source === "string" && tokens === whole ? source : undefined, maxTokens, reasoning };
}

/** For counting tokens: the prompt need not fit the context. */
export async function encodeWithoutContext(
  service: Service,
  source: PromptSource,
  options: PromptOptions,
  exchange: Exchange,
): Promise<Int32Array> {
  service.admission.admit(exchange, 1);
  const limit = textTokenLimit(service);
  const { tokens } = await encodePrompt(service, source, options, limit, exchange);
  if (tokens === undefined) throw badField(options.field, `must not have more than ${limit} tokens`);
  return tokens;
}

/** There are no `tokens` if there would be more than `limit`. */
async function encodePrompt(
  service: Service,
  source: PromptSource,
  { field, addSpecialTokens, cacheSalt }: PromptOptions,
  limit: number,
  exchange: Exchange,
): Promise<{ tokens?: Int32Array; reasoning?: Reasoning }> {
  if (typeof source !== "string" && !("messages" in source)) {
    if (source.length > limit) return {};
    checkTokens(source, service.engine.info.vocabularySize, field);
    return { tokens: new Int32Array(source) };
  }
  const { tokenizer, reasoningFormat } = service.text;
  if (!tokenizer) throw badField(field, "cannot be text, because the model has no tokenizer.json; send token ids");
  const options = { addSpecialTokens, limit, cacheSalt };
  try {
    if (typeof source === "string") return { tokens: await tokenizer.encode(source, options) };
    const variables = { ...service.defaultTemplateVariables, ...source.variables };
    const template = templateFor(service, source, field);
    const text = await template.render({ ...source, variables }, () => exchange.throwIfInterrupted());
    const tokens = await tokenizer.encode(text, options);
    return { tokens, reasoning: reasoningFormat && reasoningAfter(text, source, reasoningFormat) };
  } catch (error) {
    throw error instanceof PromptError ? new ApiError(400, error.message, field) : error;
  }
}

export function templateFor({ text }: Service, { tools = [] }: Conversation, field: string): ChatTemplate {
  const template = tools.length > 0 ? text.toolTemplate : text.chatTemplate;
  if (!template) throw new ApiError(400, "The model has no chat template. Start with --chat-template.", field);
  return template;
}

export function textTokenLimit({ engine }: Service): number {
  return Math.max(LIMITS.textTokens, engine.info.maxModelLength);
}

export function checkTokens(tokens: ArrayLike<unknown>, vocabularySize: number, field: string): void {
  for (let index = 0; index < tokens.length; index++) {
    const token = tokens[index] as number;
    if (Number.isInteger(token) && token >= 0 && token < vocabularySize) continue;
    const culprit = typeof token === "number" ? token : "an item";
    throw badField(field, `holds ${culprit}, which is not a token id from 0 to ${vocabularySize - 1}`);
  }
}
