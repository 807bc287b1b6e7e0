import type { FromSchema } from "json-schema-to-ts";
import { bodyReader } from "../body-reader.js";
import { badField } from "../errors.js";
import type { Delta, Task, Usage } from "../generation/task.js";
import { LIMITS } from "../limits.js";
import type { Service } from "../service.js";
import { CONVERSATION_FIELDS, messageText, readConversation, UNSUPPORTED_CONVERSATION } from "./conversation.js";
import { OpenAiFormat } from "./format.js";
import {
  FLAG,
  never,
  readPromptOptions,
  readSharedFields,
  SHARED_FIELDS,
  TOP_COUNT,
  UNSUPPORTED_SAMPLING,
} from "./sampling-fields.js";

export const CHAT_SCHEMA = {
  type: "object",
  required: ["messages"],
  properties: {
    ...CONVERSATION_FIELDS,
    max_completion_tokens: { type: "integer", minimum: 1 },
    max_tokens: { type: "integer", minimum: 1 },
    logprobs: FLAG,
    top_logprobs: TOP_COUNT,
    ...SHARED_FIELDS,
  },
} as const;

type ChatBody = FromSchema<typeof CHAT_SCHEMA>;

export const readChatBody = bodyReader<ChatBody>(CHAT_SCHEMA, {
  ...UNSUPPORTED_SAMPLING,
  ...UNSUPPORTED_CONVERSATION,
  include_reasoning: (wanted) => wanted === true,
  thinking_token_budget: never,
  modalities: (kinds) => Array.isArray(kinds) && kinds.every((kind) => kind === "text"),
  audio: never,
  web_search_options: never,
});

export function chatTask(body: ChatBody, service: Service): Task {
  if (body.top_logprobs && !body.logprobs) throw badField("top_logprobs", "needs logprobs to be true");
  const field = body.max_completion_tokens === undefined ? "max_tokens" : "max_completion_tokens";
  const count = body[field];
  const logprobs = body.logprobs ? (body.top_logprobs ?? 0) : undefined;
  const { max_new_tokens: modelDefault = Number.POSITIVE_INFINITY } = service.text.samplingDefaults;
  // On a long context, an open-ended reply stays within the logprob limit instead of being refused by it.
  const affordable = logprobs === undefined ? modelDefault : LIMITS.logprobs / ((body.n ?? 1) * (logprobs + 1));
  return {
    ...readSharedFields(body, service),
    sources: [readConversation(body.messages, body)],
    // The template writes its own BOS.
    promptOptions: readPromptOptions(body, "messages", false),
    maxTokens: count === undefined ? undefined : { count, field },
    defaultMaxTokens: Math.min(modelDefault, Math.floor(affordable)),
    logprobs,
  };
}

export class ChatFormat extends OpenAiFormat {
  readonly #body: ChatBody;
  /** With `echo`, the assistant's message that the reply continues. */
  readonly #echoed: string;

  constructor(service: Service, body: ChatBody, id: string) {
    super(service, body, `chatcmpl-${id}`, "chat.completion.chunk");
    this.#body = body;
    const last = body.messages[body.messages.length - 1];
    this.#echoed = body.echo && last.role === "assistant" ? messageText(last, "messages") : "";
  }

  whole(choices: Delta[], usage: Usage): object {
    const { prompt_logprobs: topCount, return_token_ids: withIds } = this.#body;
    const { opening } = choices[0];
    const spelled = choices.map((choice) =>
      this.#choice(choice, { role: "assistant", content: this.#echoed + choice.text, refusal: null }, undefined),
    );
    return {
      ...this.envelope("chat.completion", spelled, usage),
      prompt_logprobs: topCount === undefined ? undefined : this.logprobs.prompt(opening?.logprobs ?? [], topCount),
      prompt_token_ids: withIds && opening ? [...opening.prompt.tokens] : undefined,
    };
  }

  frames(delta: Delta): string {
    const { index, opening, text, usage } = delta;
    const content = this.chunk(
      this.#choice(delta, undefined, { content: opening ? this.#echoed + text : text }),
      usage,
    );
    if (!opening) return content;
    // Sent with the first token and not before it, because load tools time any chunk as a token.
    const role = { index, delta: { role: "assistant", content: "" }, logprobs: null, finish_reason: null };
    const promptIds = this.#body.return_token_ids ? `,"prompt_token_ids":[${opening.prompt.tokens}]` : "";
    return this.chunk(role, { ...usage, completionTokens: 0 }, promptIds) + content;
  }

  #choice({ index, tokens, logprobs, finish }: Delta, message: object | undefined, delta: object | undefined): object {
    return {
      index,
      message,
      delta,
      logprobs: logprobs ? this.logprobs.chat(logprobs) : null,
      finish_reason: finish?.reason ?? null,
      stop_reason: finish && (finish.cause ?? null),
      token_ids: this.#body.return_token_ids ? tokens : undefined,
    };
  }
}
