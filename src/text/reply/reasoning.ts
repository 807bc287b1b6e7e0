import type { Grammar } from "../../grammar/grammar.js";
import type { Conversation } from "../conversation.js";

export interface ReasoningFormat {
  start: string;
  end: string;
}

/** How a reply may reason before it answers. */
export interface Reasoning extends ReasoningFormat {
  /** The prompt ends inside the reasoning. Otherwise the model may open it, or answer at once. */
  open: boolean;
}

const THINK = { start: "<think>", end: "</think>" };
const MISTRAL = { start: "[THINK]", end: "[/THINK]" };

/** By vLLM's names. */
export const REASONING_PARSERS = {
  deepseek_r1: THINK,
  deepseek_v3: THINK,
  qwen3: THINK,
  glm45: THINK,
  mistral: MISTRAL,
  granite: { start: "Here is my thought process:", end: "Here is my response:" },
  none: undefined,
} satisfies Record<string, ReasoningFormat | undefined>;

export type ReasoningParserName = keyof typeof REASONING_PARSERS;

export function detectReasoningFormat(template: string): ReasoningFormat | undefined {
  return [THINK, MISTRAL].find(({ start, end }) => template.includes(start) || template.includes(end));
}

/** Undefined if the rendered prompt has put the reasoning behind it. */
export function reasoningAfter(
  prompt: string,
  { messages, ending }: Conversation,
  format: ReasoningFormat,
): Reasoning | undefined {
  const continued = ending === "continue" ? messages[messages.length - 1].content.trim() : "";
  if (continued !== "") {
    const open = continued.lastIndexOf(format.start) > continued.lastIndexOf(format.end);
    return open ? { ...format, open } : undefined;
  }
  const tail = prompt.trimEnd();
  return tail.endsWith(format.end) ? undefined : { ...format, open: tail.endsWith(format.start) };
}

/** Leaves the reasoning free, and holds what follows it to `answer`. */
export function afterReasoning(answer: Grammar, { start, end, open }: Reasoning): Grammar {
  const rest: Grammar[] = [{ kind: "until", marker: end }, { kind: "space" }];
  if (open) return { kind: "sequence", parts: [...rest, answer] };
  const reasoning: Grammar = { kind: "sequence", parts: [{ kind: "marker", text: start }, ...rest] };
  return { kind: "sequence", parts: [{ kind: "repeat", part: reasoning, min: 0, max: 1 }, answer] };
}
