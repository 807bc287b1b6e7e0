import type { FromSchema } from "json-schema-to-ts";
import { type Part, textOf } from "../../text/reply/parts.js";
import { bodyReader, never, required } from "../body-reader.js";
import { readText } from "../chat-fields.js";
import { badField } from "../errors.js";
import { FLAG, TEXT } from "../field-types.js";
import { chatTask, type ToolChoice } from "../generation/chat-task.js";
import type { Delta, Finish, Task, Usage } from "../generation/task.js";
import { LIMITS } from "../limits.js";
import { UNSUPPORTED_SAMPLING } from "../sampling-fields.js";
import type { Service } from "../service.js";
import { readStructuredFields } from "../structured/fields.js";
import { CONVERSATION_FIELDS, readConversation, UNSUPPORTED_CONVERSATION } from "./conversation.js";
import { OpenAiFormat } from "./format.js";
import { readPromptOptions, readSharedFields, SHARED_FIELDS, TOP_COUNT } from "./shared-fields.js";

export const CHAT_SCHEMA = {
  type: "object",
  required: ["messages"],
  properties: {
    ...CONVERSATION_FIELDS,
    max_completion_tokens: { type: "integer", minimum: 1 },
    max_tokens: { type: "integer", minimum: 1 },
    logprobs: FLAG,
    top_logprobs: TOP_COUNT,
    tool_choice: {
      type: ["string", "object"],
      pattern: "^(none|auto|required)$",
      properties: { type: { enum: ["function"] }, function: { type: "object", properties: { name: TEXT } } },
    },
    parallel_tool_calls: FLAG,
    include_reasoning: FLAG,
    ...SHARED_FIELDS,
  },
} as const;

type ChatBody = FromSchema<typeof CHAT_SCHEMA>;

export const readChatBody = bodyReader<ChatBody>(CHAT_SCHEMA, {
  ...UNSUPPORTED_SAMPLING,
  ...UNSUPPORTED_CONVERSATION,
  modalities: (kinds) => Array.isArray(kinds) && kinds.every((kind) => kind === "text"),
  audio: never,
  web_search_options: never,
});

export function chatCompletionTask(body: ChatBody, service: Service): Task {
  if (body.top_logprobs && !body.logprobs) throw badField("top_logprobs", "needs logprobs to be true");
  const field = body.max_completion_tokens === undefined ? "max_tokens" : "max_completion_tokens";
  const { [field]: count, tool_choice: choice = "auto" } = body;
  const named = typeof choice === "object" && { name: required(choice.function?.name, "tool_choice.function.name") };
  const chat = chatTask(
    {
      conversation: readConversation(body.messages, body),
      fields: { messages: "messages", parameters: "function.parameters" },
      toolChoice: named || (choice as ToolChoice),
      toolOptions: body.tools?.map((tool) => tool.function),
      parallelCalls: body.parallel_tool_calls ?? true,
      answer: readStructuredFields(body),
      maxTokens: count === undefined ? undefined : { count, field },
    },
    service,
  );
  const logprobs = body.logprobs ? (body.top_logprobs ?? 0) : undefined;
  // On a long context, an open-ended reply stays within the logprob limit instead of being refused by it.
  const affordable = logprobs === undefined ? Infinity : LIMITS.logprobs / ((body.n ?? 1) * (logprobs + 1));
  return {
    ...readSharedFields(body, service),
    ...chat,
    promptOptions: readPromptOptions(body, chat.promptOptions),
    defaultMaxTokens: Math.min(chat.defaultMaxTokens, Math.floor(affordable)),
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
    this.#echoed = body.echo && last.role === "assistant" ? readText(last.content, "messages") : "";
  }

  whole(choices: Delta[], usage: Usage): object {
    const { prompt_logprobs: topCount, return_token_ids: withIds } = this.#body;
    const { opening } = choices[0];
    const spelled = choices.map((choice) => {
      const { content = null, ...rest } = this.#message(choice.parts, this.#echoed);
      return this.#choice(choice, { role: "assistant", content, refusal: null, ...rest }, undefined);
    });
    return {
      ...this.envelope("chat.completion", spelled, usage),
      prompt_logprobs: topCount === undefined ? undefined : this.logprobs.prompt(opening?.logprobs ?? [], topCount),
      prompt_token_ids: withIds && opening ? [...opening.prompt.tokens] : undefined,
    };
  }

  frames(delta: Delta): string {
    const { index, opening, parts, usage } = delta;
    const message = this.#message(parts, opening ? this.#echoed : "");
    const content = this.chunk(this.#choice(delta, undefined, message), usage);
    if (!opening) return content;
    // Sent with the first token and not before it, because load tools time any chunk as a token.
    const role = { index, delta: { role: "assistant", content: "" }, logprobs: null, finish_reason: null };
    const promptIds = this.#body.return_token_ids ? `,"prompt_token_ids":[${opening.prompt.tokens}]` : "";
    return this.chunk(role, { ...usage, completionTokens: 0 }, promptIds) + content;
  }

  /** vLLM has renamed `reasoning_content` to `reasoning`, and clients read one or the other. */
  #message(parts: Part[], echoed: string): Record<string, unknown> {
    const content = echoed + textOf(parts);
    if (parts.every(({ kind }) => kind === "text")) return { content };
    const reasoning = (this.#body.include_reasoning !== false && textOf(parts, "reasoning")) || undefined;
    const calls = parts.filter((part) => part.kind === "call").map((part) => this.#call(part));
    return {
      content: content || undefined,
      reasoning,
      reasoning_content: reasoning,
      tool_calls: calls.length > 0 ? calls : undefined,
    };
  }

  #call({ call: { index, id, name }, text, opens }: Part & { kind: "call" }): object {
    if (!opens) return { index, function: { arguments: text } };
    return { index: this.streamed ? index : undefined, id, type: "function", function: { name, arguments: text } };
  }

  #choice({ index, tokens, logprobs, finish }: Delta, message: object | undefined, delta: object | undefined): object {
    return {
      index,
      message,
      delta,
      logprobs: logprobs ? this.logprobs.chat(logprobs) : null,
      finish_reason: finish ? this.#finishReason(finish) : null,
      stop_reason: finish && (finish.cause ?? null),
      token_ids: this.#body.return_token_ids ? tokens : undefined,
    };
  }

  /** OpenAI and vLLM report a named tool's call as a plain stop. */
  #finishReason({ reason, awaitsResults }: Finish): string {
    return awaitsResults && typeof this.#body.tool_choice !== "object" ? "tool_calls" : reason;
  }
}
