import type { FromSchema } from "json-schema-to-ts";
import type { Grammar } from "../../grammar/grammar.js";
import type { ChatMessage } from "../../text/conversation.js";
import { bodyReader, isEmpty, never, required } from "../body-reader.js";
import { effortVariables, functionTool, readText, TEXT_CONTENT, TOOL_NAME } from "../chat-fields.js";
import { badField } from "../errors.js";
import { FLAG, OPTIONAL_OBJECT, OPTIONAL_TEXT, TEXT } from "../field-types.js";
import { chatTask, type ToolChoice } from "../generation/chat-task.js";
import type { Task } from "../generation/task.js";
import { LIMITS } from "../limits.js";
import { readSamplingFields, SAMPLING_FIELDS, UNSUPPORTED_SAMPLING } from "../sampling-fields.js";
import type { Service } from "../service.js";
import { jsonGrammar, readStructuredFields, STRUCTURED_FIELDS } from "../structured/fields.js";

const ITEM = {
  type: "object",
  properties: {
    type: { enum: ["message", "reasoning", "function_call", "function_call_output"] },
    role: { enum: ["system", "developer", "user", "assistant"] },
    content: TEXT_CONTENT,
    summary: TEXT_CONTENT,
    call_id: TEXT,
    name: OPTIONAL_TEXT,
    arguments: TEXT,
    output: TEXT_CONTENT,
  },
} as const;

const TOOL = {
  type: "object",
  required: ["type"],
  properties: {
    type: { enum: ["function"] },
    name: TOOL_NAME,
    description: OPTIONAL_TEXT,
    parameters: OPTIONAL_OBJECT,
  },
} as const;

export const RESPONSE_SCHEMA = {
  type: "object",
  required: ["input"],
  properties: {
    input: { type: ["string", "array"], minItems: 1, maxItems: LIMITS.messages, items: ITEM },
    instructions: TEXT,
    max_output_tokens: { type: "integer", minimum: 1 },
    tools: { type: "array", maxItems: LIMITS.tools, items: TOOL },
    tool_choice: {
      type: ["string", "object"],
      pattern: "^(none|auto|required)$",
      properties: { type: { enum: ["function"] }, name: TEXT },
    },
    parallel_tool_calls: FLAG,
    text: {
      type: "object",
      properties: {
        format: {
          ...OPTIONAL_OBJECT,
          required: ["type"],
          properties: { type: { enum: ["text", "json_object", "json_schema"] }, schema: { type: "object" } },
        },
        verbosity: { enum: ["medium", null] },
      },
    },
    reasoning: { type: "object", properties: { effort: OPTIONAL_TEXT } },
    metadata: { type: "object", maxProperties: 16, additionalProperties: TEXT },
    chat_template_kwargs: { type: "object" },
    ...SAMPLING_FIELDS,
    ...STRUCTURED_FIELDS,
  },
} as const;

export type ResponseBody = FromSchema<typeof RESPONSE_SCHEMA>;

export const readResponseBody = bodyReader<ResponseBody>(RESPONSE_SCHEMA, {
  ...UNSUPPORTED_SAMPLING,
  previous_response_id: never,
  conversation: never,
  prompt: never,
  context_management: isEmpty,
  background: (wanted) => wanted === false,
  truncation: (strategy) => strategy === "disabled",
  top_logprobs: (count) => count === 0,
  // Reasoning goes back and forth in the clear, and the other extras belong to tools that are refused.
  include: (extras) => Array.isArray(extras) && !extras.includes("message.output_text.logprobs"),
});

export function responseTask(body: ResponseBody, service: Service): Task {
  const { input, instructions, tools, max_output_tokens: count, tool_choice: choice = "auto" } = body;
  const named = typeof choice === "object" && { name: required(choice.name, "tool_choice.name") };
  const messages = readItems(typeof input === "string" ? [{ role: "user", content: input }] : input);
  if (instructions) messages.unshift({ role: "system", content: instructions });
  const chat = chatTask(
    {
      conversation: {
        messages,
        tools: tools?.map((tool, index) =>
          functionTool({ ...tool, name: required(tool.name, `tools[${index}].name`) }),
        ),
        ending: "new-turn",
        variables: { ...effortVariables(body.reasoning?.effort), ...body.chat_template_kwargs },
      },
      fields: { messages: "input", parameters: "parameters" },
      toolChoice: named || (choice as ToolChoice),
      toolOptions: tools,
      parallelCalls: body.parallel_tool_calls ?? true,
      answer: readAnswerFormat(body),
      maxTokens: count === undefined ? undefined : { count, field: "max_output_tokens" },
    },
    service,
  );
  return { ...readSamplingFields(body, service), ...chat };
}

function readAnswerFormat(body: ResponseBody): Grammar | undefined {
  const extension = readStructuredFields(body);
  const { type = "text", schema } = body.text?.format ?? {};
  if (type === "text") return extension;
  if (extension) throw badField("text.format", "cannot be combined with another format");
  return jsonGrammar(type === "json_object" ? { type: "object" } : schema, "text.format.schema");
}

/** The reasoning, text and calls of one reply are separate items here, and one message in a template. */
function readItems(items: FromSchema<typeof ITEM>[]): ChatMessage[] {
  const messages: ChatMessage[] = [];
  const assistant = (joins: (last: ChatMessage) => boolean): ChatMessage => {
    const last = messages.at(-1);
    if (last?.role !== "assistant" || !joins(last)) messages.push({ role: "assistant", content: "" });
    return messages[messages.length - 1];
  };
  for (const [index, item] of items.entries()) {
    const field = `input[${index}]`;
    const need = <Key extends keyof typeof ITEM.properties>(key: Key): NonNullable<(typeof item)[Key]> =>
      required(item[key], `${field}.${key}`) as NonNullable<(typeof item)[Key]>;
    if (item.type === "function_call") {
      const message = assistant(() => true);
      message.calls ??= [];
      message.calls.push({ id: need("call_id"), name: need("name"), arguments: need("arguments") });
    } else if (item.type === "function_call_output") {
      messages.push({ role: "tool", content: readText(need("output"), `${field}.output`), callId: need("call_id") });
    } else if (item.type === "reasoning") {
      const reasoning = readText(item.content, `${field}.content`) || readText(item.summary, `${field}.summary`);
      if (reasoning !== "") messages.push({ role: "assistant", content: "", reasoning });
    } else if (need("role") === "assistant") {
      const message = assistant(({ content, calls }) => content === "" || calls !== undefined);
      message.content += readText(need("content"), `${field}.content`);
    } else {
      messages.push({ role: need("role"), content: readText(need("content"), `${field}.content`) });
    }
  }
  if (messages.length === 0) throw badField("input", "must hold a message");
  return messages;
}
