/** What the chat protocols have in common once their spelling is taken off. */

import type { Grammar } from "../../grammar/grammar.js";
import type { Conversation } from "../../text/conversation.js";
import { callGrammar, optionalCalls } from "../../text/tools/call-grammar.js";
import { badField } from "../errors.js";
import type { Service } from "../service.js";
import { templateFor } from "./prompts.js";
import type { Task } from "./task.js";

export type ToolChoice = "none" | "auto" | "required" | { name: string };

export interface Chat {
  conversation: Conversation;
  /** The request fields that hold the messages, and within a tool its parameters. */
  fields: { messages: string; parameters: string };
  toolChoice: ToolChoice;
  /** The request's own list, which says of each tool whether it is `strict`. */
  toolOptions?: readonly Record<string, unknown>[];
  parallelCalls: boolean;
  /** What an answer in text must be. */
  answer?: Grammar;
  maxTokens?: Task["maxTokens"];
}

const ANY_ARGUMENTS = { additionalProperties: true };

type ChatTask = Pick<Task, "sources" | "promptOptions" | "maxTokens" | "defaultMaxTokens" | "calls" | "grammar">;

export function chatTask(chat: Chat, service: Service): ChatTask {
  return {
    sources: [chat.conversation],
    // The template writes its own BOS.
    promptOptions: { field: chat.fields.messages, addSpecialTokens: false },
    maxTokens: chat.maxTokens,
    defaultMaxTokens: service.text.samplingDefaults.max_new_tokens ?? Number.POSITIVE_INFINITY,
    ...readToolChoice(chat, service),
  };
}

function readToolChoice(chat: Chat, service: Service): Pick<Task, "calls" | "grammar"> {
  const { conversation, fields, toolChoice, answer } = chat;
  const { tools = [] } = conversation;
  const forced = toolChoice !== "none" && toolChoice !== "auto";
  if (forced && tools.length === 0) throw badField("tool_choice", "cannot force a call when there are no tools");
  if (tools.length === 0 || toolChoice === "none") return { grammar: answer };

  const named = typeof toolChoice === "object" ? toolChoice.name : undefined;
  const callable = tools
    .map((tool, index) => ({
      ...tool.function,
      strict: chat.toolOptions?.[index].strict === true,
      field: `tools[${index}].${fields.parameters}`,
    }))
    .filter(({ name }) => name === (named ?? name));
  if (callable.length === 0) throw badField("tool_choice", "names a tool that is not among the tools");
  if (new Set(callable.map(({ name }) => name)).size < callable.length) {
    throw badField("tools", "must not hold two tools with one name");
  }

  const { toolFormat: format, hasForeignCalls } = templateFor(service, conversation, fields.messages);
  const exclusive = forced || answer !== undefined;
  if (hasForeignCalls && !exclusive) {
    throw badField("tool_choice", "cannot be auto: no parser reads this model's calls (see --tool-call-parser)");
  }
  const parallel = chat.parallelCalls && named === undefined;
  // With no marker before a call, a grammar cannot tell it from an answer in JSON.
  const enforced = exclusive || (!format.unmarked && callable.some(({ strict }) => strict));
  const calls = { format, tools, parallel, enforced, exclusive };
  if (!enforced) return { calls };
  const held = callable.map((tool) => (forced || tool.strict ? tool : { ...tool, parameters: ANY_ARGUMENTS }));
  const grammar = callGrammar(format, held, parallel);
  if (forced) return { calls, grammar };
  return { calls, grammar: answer ? { kind: "choice", options: [grammar, answer] } : optionalCalls(format, grammar) };
}
