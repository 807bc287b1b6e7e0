/** The fields that describe a conversation, in chat completions and /tokenize. */

import type { FromSchema } from "json-schema-to-ts";
import type { ChatMessage, Conversation } from "../../text/conversation.js";
import { isEmpty, never, notSupported, required, type UnsupportedFields } from "../body-reader.js";
import { effortVariables, readText, TEXT_CONTENT, TOOL_NAME } from "../chat-fields.js";
import { badField } from "../errors.js";
import { FLAG, OPTIONAL_OBJECT, OPTIONAL_TEXT, TEXT } from "../field-types.js";
import { LIMITS } from "../limits.js";

const CALL = {
  type: "object",
  required: ["id", "function"],
  properties: {
    id: TEXT,
    function: {
      type: "object",
      required: ["name"],
      properties: { name: TEXT, arguments: { type: ["string", "object", "null"] } },
    },
  },
} as const;

const MESSAGE = {
  type: "object",
  required: ["role"],
  properties: {
    role: { enum: ["system", "developer", "user", "assistant", "tool"] },
    content: TEXT_CONTENT,
    name: OPTIONAL_TEXT,
    reasoning: OPTIONAL_TEXT,
    reasoning_content: OPTIONAL_TEXT,
    tool_calls: { type: ["array", "null"], maxItems: LIMITS.tools, items: CALL },
    tool_call_id: OPTIONAL_TEXT,
  },
} as const;

const TOOL = {
  type: "object",
  required: ["type", "function"],
  properties: {
    type: { enum: ["function"] },
    function: {
      type: "object",
      required: ["name"],
      properties: { name: TOOL_NAME, description: OPTIONAL_TEXT, parameters: OPTIONAL_OBJECT },
    },
  },
} as const;

export const CONVERSATION_FIELDS = {
  messages: { type: "array", minItems: 1, maxItems: LIMITS.messages, items: MESSAGE },
  tools: { type: "array", maxItems: LIMITS.tools, items: TOOL },
  add_generation_prompt: FLAG,
  continue_final_message: FLAG,
  chat_template_kwargs: { type: "object" },
  documents: { type: "array", items: { type: "object" } },
  reasoning_effort: { type: "string", description: "Passed to the chat template; none turns thinking off." },
} as const;

type Message = FromSchema<typeof MESSAGE>;
type ConversationBody = FromSchema<{ type: "object"; properties: typeof CONVERSATION_FIELDS }>;

export const UNSUPPORTED_CONVERSATION: UnsupportedFields = {
  functions: isEmpty,
  function_call: (choice) => choice === "none" || choice === "auto",
  chat_template: never,
};

export function readConversation(messages: Message[], body: ConversationBody): Conversation {
  const { continue_final_message: continues = false, add_generation_prompt: opensTurn = !continues } = body;
  if (continues && opensTurn) throw badField("continue_final_message", "cannot be set with add_generation_prompt");
  const { tools, documents, reasoning_effort, chat_template_kwargs } = body;
  return {
    messages: messages.map((message, index) => readMessage(message, `messages[${index}]`)),
    tools,
    ending: continues ? "continue" : opensTurn ? "new-turn" : "closed",
    variables: { ...(documents && { documents }), ...effortVariables(reasoning_effort), ...chat_template_kwargs },
  };
}

function readMessage(message: Message, field: string): ChatMessage {
  const { role, content, tool_calls: calls } = message;
  for (const name of ["function_call", "audio"]) {
    if (!isEmpty(message[name] ?? [])) throw notSupported(`${field}.${name}`);
  }
  if (content === undefined && role !== "assistant") throw badField(`${field}.content`, "is required");
  if (calls?.length && role !== "assistant") throw badField(`${field}.tool_calls`, "must be in an assistant's message");
  return {
    role,
    content: readText(content, `${field}.content`),
    name: message.name ?? undefined,
    reasoning: message.reasoning ?? message.reasoning_content ?? undefined,
    calls: calls?.map(({ id, function: { name, arguments: given } }) => ({ id, name, arguments: given ?? "{}" })),
    callId: role === "tool" ? required(message.tool_call_id, `${field}.tool_call_id`) : undefined,
  };
}
