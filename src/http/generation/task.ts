/** The one request that every protocol translates to, and the one kind of event that it translates back. */

import type { SamplingParameters, TokenLogprobs } from "../../engine/api.js";
import type { Grammar } from "../../grammar/grammar.js";
import type { Conversation } from "../../text/conversation.js";
import type { CallRules } from "../../text/reply/parser.js";
import { appendPart, type Part } from "../../text/reply/parts.js";
import type { Reasoning } from "../../text/reply/reasoning.js";

export type PromptSource = string | readonly number[] | Conversation;

export interface PromptOptions {
  /** The request field to blame for a bad prompt. */
  field: string;
  addSpecialTokens: boolean;
  /** Keep only this many tokens, from the end; "fit" keeps as many as the context has room for. */
  truncate?: number | "fit";
  cacheSalt?: string;
}

/** Its token ids are inside the vocabulary and its numbers in range. Its prompts are not yet read. */
export interface Task {
  sources: readonly PromptSource[];
  promptOptions: PromptOptions;
  /** For each prompt. */
  choices: number;
  /** If given, it must fit the context. */
  maxTokens?: { count: number; field: string };
  /** Otherwise this applies, as far as it fits. */
  defaultMaxTokens: number;
  minTokens: number;
  /** Absent for a random one. */
  seed?: bigint;
  sampling: Omit<SamplingParameters, "seed">;
  stopStrings: readonly string[];
  /** The request's own, which are reported as the cause of a stop. */
  stopTokens: readonly number[];
  /** The model's, unless the request ignores them. */
  endTokens: readonly number[];
  /** Whether the stop string or token is part of the text. */
  keepStop: boolean;
  skipSpecialTokens: boolean;
  logprobs?: number;
  promptLogprobs?: number;
  cacheSalt?: string;
  calls?: CallRules;
  /** What must follow the reasoning, if there is any. */
  grammar?: Grammar;
}

export interface Prompt {
  tokens: Int32Array;
  /** What the client sent, if that was text and all of it was kept. */
  text?: string;
  maxTokens: number;
  reasoning?: Reasoning;
}

export interface Usage {
  promptTokens: number;
  cachedTokens: number;
  completionTokens: number;
}

export interface Finish {
  reason: "stop" | "length";
  /** The request's stop string or stop token. */
  cause?: string | number;
  /** The model made calls, and then ended its turn. */
  awaitsResults: boolean;
  reasoningTokens: number;
}

/** What one choice has produced since its last delta. A whole reply is its deltas merged. */
export interface Delta {
  /** Prompt index times n, plus the choice's number. */
  index: number;
  /** In a choice's first delta. */
  opening?: { prompt: Prompt; logprobs?: TokenLogprobs[] };
  parts: Part[];
  tokens: number[];
  logprobs?: TokenLogprobs[];
  /** Of this choice alone, so far. */
  usage: Usage;
  /** In a choice's last delta. */
  finish?: Finish;
}

/** Adds `delta` to what `pending` holds for its choice. */
export function mergeDelta(pending: Map<number, Delta>, delta: Delta): void {
  const earlier = pending.get(delta.index);
  if (earlier === undefined) {
    pending.set(delta.index, delta);
    return;
  }
  for (const part of delta.parts) appendPart(earlier.parts, part);
  earlier.tokens.push(...delta.tokens);
  if (delta.logprobs) earlier.logprobs?.push(...delta.logprobs);
  earlier.usage = delta.usage;
  earlier.finish = delta.finish;
}
