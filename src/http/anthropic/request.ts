import type { FromSchema } from "json-schema-to-ts";
import type { ChatMessage, Conversation } from "../../text/conversation.js";
import { bodyReader, isEmpty, never, required, type UnsupportedFields } from "../body-reader.js";
import {
  effortVariables,
  functionTool,
  readText,
  readTextPart,
  TEXT_CONTENT,
  TOOL_NAME,
  thinkingVariables,
} from "../chat-fields.js";
import { badField } from "../errors.js";
import { FLAG, OPTIONAL_FLAG, OPTIONAL_OBJECT, OPTIONAL_TEXT, TEXT } from "../field-types.js";
import { chatTask } from "../generation/chat-task.js";
import type { Task } from "../generation/task.js";
import { LIMITS } from "../limits.js";
import { readSamplingFields, SAMPLING_FIELDS, UNSUPPORTED_SAMPLING } from "../sampling-fields.js";
import type { Service } from "../service.js";
import { jsonGrammar, STRUCTURED_FIELDS } from "../structured/fields.js";

const BLOCK = {
  type: "object",
  required: ["type"],
  properties: {
    type: TEXT,
    text: TEXT,
    thinking: TEXT,
    id: TEXT,
    name: TEXT,
    input: { type: "object" },
    tool_use_id: TEXT,
    content: TEXT_CONTENT,
    is_error: OPTIONAL_FLAG,
  },
} as const;

const MESSAGE = {
  type: "object",
  required: ["role", "content"],
  properties: { role: { enum: ["user", "assistant", "system"] }, content: { type: ["string", "array"], items: BLOCK } },
} as const;

const TOOL = {
  type: "object",
  required: ["name"],
  properties: {
    type: { enum: ["custom", null] },
    name: TOOL_NAME,
    description: OPTIONAL_TEXT,
    input_schema: { type: "object" },
  },
} as const;

const OUTPUT_FORMAT = {
  ...OPTIONAL_OBJECT,
  required: ["type", "schema"],
  properties: { type: { enum: ["json_schema"] }, schema: { type: "object" } },
} as const;

export const COUNT_SCHEMA = {
  type: "object",
  required: ["messages"],
  properties: {
    model: TEXT,
    messages: { type: "array", minItems: 1, maxItems: LIMITS.messages, items: MESSAGE },
    system: TEXT_CONTENT,
    tools: { type: "array", maxItems: LIMITS.tools, items: TOOL },
    thinking: {
      type: "object",
      required: ["type"],
      properties: { type: { enum: ["enabled", "adaptive", "disabled"] } },
    },
    output_config: { type: "object", properties: { effort: OPTIONAL_TEXT, format: OUTPUT_FORMAT } },
    chat_template_kwargs: { type: "object" },
  },
} as const;

export const MESSAGES_SCHEMA = {
  type: "object",
  required: ["messages", "max_tokens"],
  properties: {
    ...COUNT_SCHEMA.properties,
    max_tokens: { type: "integer", minimum: 1 },
    stop_sequences: { type: "array", maxItems: LIMITS.stopStrings, items: SAMPLING_FIELDS.stop.items },
    tool_choice: {
      type: "object",
      required: ["type"],
      properties: { type: { enum: ["auto", "any", "tool", "none"] }, name: TEXT, disable_parallel_tool_use: FLAG },
    },
    output_format: OUTPUT_FORMAT,
    ...SAMPLING_FIELDS,
  },
} as const;

type CountBody = FromSchema<typeof COUNT_SCHEMA>;
export type MessagesBody = FromSchema<typeof MESSAGES_SCHEMA>;

const UNSUPPORTED: UnsupportedFields = {
  ...UNSUPPORTED_SAMPLING,
  ...Object.fromEntries(Object.keys(STRUCTURED_FIELDS).map((name) => [name, never])),
  container: never,
  mcp_servers: isEmpty,
};

export const readCountBody = bodyReader<CountBody>(COUNT_SCHEMA, UNSUPPORTED);
export const readMessagesBody = bodyReader<MessagesBody>(MESSAGES_SCHEMA, UNSUPPORTED);

export function messagesTask(body: MessagesBody, service: Service): Task {
  const { type = "auto", name, disable_parallel_tool_use: oneCall } = body.tool_choice ?? {};
  const format = body.output_config?.format ?? body.output_format;
  const formatField = body.output_config?.format ? "output_config.format.schema" : "output_format.schema";
  const chat = chatTask(
    {
      conversation: readConversation(body),
      fields: { messages: "messages", parameters: "input_schema" },
      toolChoice: type === "tool" ? { name: required(name, "tool_choice.name") } : type === "any" ? "required" : type,
      toolOptions: body.tools,
      parallelCalls: !oneCall,
      answer: format ? jsonGrammar(format.schema, formatField) : undefined,
      maxTokens: { count: body.max_tokens, field: "max_tokens" },
    },
    service,
  );
  return { ...readSamplingFields({ ...body, stop: body.stop_sequences ?? body.stop }, service), ...chat };
}

/** A last message from the assistant is the start of the reply. */
export function readConversation(body: CountBody): Conversation {
  const messages = body.messages.flatMap((message, index) => readMessage(message, `messages[${index}].content`));
  if (messages.length > LIMITS.messages) {
    throw badField("messages", `must not hold more than ${LIMITS.messages} messages and tool results`);
  }
  const last = messages[messages.length - 1];
  const system = readText(body.system, "system");
  return {
    messages: system === "" ? messages : [{ role: "system", content: system }, ...messages],
    tools: body.tools?.map((tool, index) =>
      functionTool({ ...tool, parameters: required(tool.input_schema, `tools[${index}].input_schema`) }),
    ),
    ending: last.role === "assistant" && !last.calls ? "continue" : "new-turn",
    variables: {
      ...effortVariables(body.output_config?.effort),
      ...(body.thinking && thinkingVariables(body.thinking.type !== "disabled")),
      ...body.chat_template_kwargs,
    },
  };
}

/** Each tool result is a message of its own in a template, and comes before the user's words. */
function readMessage({ role, content }: FromSchema<typeof MESSAGE>, field: string): ChatMessage[] {
  if (typeof content === "string") return [{ role, content }];
  const message: ChatMessage = { role, content: "" };
  const results: ChatMessage[] = [];
  const texts: string[] = [];
  for (const [index, block] of content.entries()) {
    const at = `${field}[${index}]`;
    if (block.type === "tool_result" && role === "user") {
      const text = (block.is_error ? "Error: " : "") + readText(block.content, `${at}.content`);
      results.push({ role: "tool", content: text, callId: required(block.tool_use_id, `${at}.tool_use_id`) });
    } else if (block.type === "tool_use" && role === "assistant") {
      const [id, name] = [required(block.id, `${at}.id`), required(block.name, `${at}.name`)];
      message.calls ??= [];
      message.calls.push({ id, name, arguments: required(block.input, `${at}.input`) });
    } else if (block.type === "thinking") {
      message.reasoning = (message.reasoning ?? "") + required(block.thinking, `${at}.thinking`);
    } else if (block.type === "tool_result" || block.type === "tool_use") {
      throw badField(`${at}.type`, `must not be ${block.type} in a message with the role ${role}`);
    } else if (block.type !== "redacted_thinking") {
      texts.push(readTextPart(block, at));
    }
  }
  return results.length > 0 && texts.length === 0 ? results : [...results, { ...message, content: texts.join("\n") }];
}
