/** The fields that describe a conversation, in chat completions and /tokenize. */

import type { FromSchema } from "json-schema-to-ts";
import type { ChatMessage, Conversation } from "../../text/chat-template.js";
import { notSupported, type UnsupportedFields } from "../body-reader.js";
import { badField } from "../errors.js";
import { LIMITS } from "../limits.js";
import { FLAG, isEmpty, never } from "./sampling-fields.js";

const OPTIONAL_TEXT = { type: ["string", "null"] } as const;

const MESSAGE = {
  type: "object",
  required: ["role"],
  properties: {
    role: { enum: ["system", "developer", "user", "assistant"] },
    content: {
      type: ["string", "array", "null"],
      items: {
        type: "object",
        required: ["type"],
        properties: { type: { type: "string" }, text: OPTIONAL_TEXT, refusal: OPTIONAL_TEXT },
      },
    },
    name: OPTIONAL_TEXT,
    reasoning: OPTIONAL_TEXT,
    reasoning_content: OPTIONAL_TEXT,
  },
} as const;

export const CONVERSATION_FIELDS = {
  messages: { type: "array", minItems: 1, maxItems: LIMITS.messages, items: MESSAGE },
  add_generation_prompt: FLAG,
  continue_final_message: FLAG,
  chat_template_kwargs: { type: "object" },
  documents: { type: "array", items: { type: "object" } },
  reasoning_effort: { type: "string", description: "Passed to the chat template." },
} as const;

type Message = FromSchema<typeof MESSAGE>;
type ConversationBody = FromSchema<{ type: "object"; properties: typeof CONVERSATION_FIELDS }>;

const forcesNoCall = (choice: unknown): boolean => choice === "none" || choice === "auto";

export const UNSUPPORTED_CONVERSATION: UnsupportedFields = {
  tools: isEmpty,
  tool_choice: forcesNoCall,
  functions: isEmpty,
  function_call: forcesNoCall,
  chat_template: never,
};

export function readConversation(messages: Message[], body: ConversationBody): Conversation {
  const { continue_final_message: continues = false, add_generation_prompt: opensTurn = !continues } = body;
  if (continues && opensTurn) throw badField("continue_final_message", "cannot be set with add_generation_prompt");
  const { documents, reasoning_effort, chat_template_kwargs } = body;
  for (const [field, value] of Object.entries({ documents, chat_template_kwargs })) {
    if (countValues(value) > LIMITS.templateValues) {
      throw badField(field, `must not hold more than ${LIMITS.templateValues} values`);
    }
  }
  return {
    messages: messages.map((message, index) => readMessage(message, `messages[${index}]`)),
    ending: continues ? "continue" : opensTurn ? "new-turn" : "closed",
    variables: {
      ...(documents && { documents }),
      ...(reasoning_effort && { reasoning_effort }),
      ...chat_template_kwargs,
    },
  };
}

function countValues(value: unknown): number {
  if (typeof value !== "object" || value === null) return 1;
  const items = Array.isArray(value) ? value : Object.values(value);
  return items.length > LIMITS.templateValues ? items.length : items.reduce((sum, item) => sum + countValues(item), 1);
}

function readMessage(message: Message, field: string): ChatMessage {
  for (const name of ["tool_calls", "function_call", "audio"]) {
    if (!isEmpty(message[name] ?? [])) throw notSupported(`${field}.${name}`);
  }
  if (message.content === undefined && message.role !== "assistant") throw badField(`${field}.content`, "is required");
  return {
    role: message.role,
    content: messageText(message, field),
    name: message.name ?? undefined,
    reasoning: message.reasoning ?? message.reasoning_content ?? undefined,
  };
}

/** Parts are joined with a newline, as in vLLM. */
export function messageText({ content }: Message, field: string): string {
  if (!Array.isArray(content)) return content ?? "";
  const texts = content.map(({ type, text, refusal }, index) => {
    const part = `${field}.content[${index}]`;
    if (!["text", "input_text", "output_text", "refusal"].includes(type)) {
      throw badField(`${part}.type`, "must be text: images, audio and files are not supported");
    }
    const words = text ?? refusal;
    if (typeof words !== "string") throw badField(`${part}.text`, "is required");
    return words;
  });
  return texts.join("\n");
}
