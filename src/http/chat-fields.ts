/** The fields, and parts of fields, that the chat protocols spell alike. */

import type { FromSchema } from "json-schema-to-ts";
import type { Tool } from "../text/conversation.js";
import { NAME_CHARACTER } from "../text/tools/json-calls.js";
import { badField } from "./errors.js";
import { OPTIONAL_TEXT, TEXT } from "./field-types.js";

export const TOOL_NAME = { type: "string", pattern: `^${NAME_CHARACTER}{1,256}$` } as const;

export const TEXT_CONTENT = {
  type: ["string", "array", "null"],
  items: {
    type: "object",
    required: ["type"],
    properties: { type: TEXT, text: OPTIONAL_TEXT, refusal: OPTIONAL_TEXT },
  },
} as const;

const TEXT_PARTS = ["text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text"];

/** Parts are joined with a newline, as in vLLM. */
export function readText(content: FromSchema<typeof TEXT_CONTENT> | undefined, field: string): string {
  if (!Array.isArray(content)) return content ?? "";
  return content.map((part, index) => readTextPart(part, `${field}[${index}]`)).join("\n");
}

export function readTextPart(part: { type: string; text?: string | null; refusal?: unknown }, field: string): string {
  if (!TEXT_PARTS.includes(part.type)) {
    throw badField(`${field}.type`, "must be text: images, audio and files are not supported");
  }
  const words = part.text ?? part.refusal;
  if (typeof words !== "string") throw badField(`${field}.text`, "is required");
  return words;
}

export function functionTool({ name, description, parameters }: Tool["function"]): Tool {
  return { type: "function", function: { name, description: description ?? "", ...(parameters && { parameters }) } };
}

/** Qwen's templates read `enable_thinking`; DeepSeek's and Granite's read `thinking`. */
export function thinkingVariables(thinking: boolean): object {
  return { enable_thinking: thinking, thinking };
}

export function effortVariables(effort: string | null | undefined): object {
  if (!effort) return {};
  return { reasoning_effort: effort, ...(effort === "none" && thinkingVariables(false)) };
}
