import { createHash } from "node:crypto";
import type { Piscina } from "piscina";
import type { ChatMessage, Conversation, ToolCall } from "../conversation.js";
import { PromptError } from "../errors.js";
import { JsonError, readJson } from "../json-reader.js";
import { paced, type Steps } from "../pacing.js";
import { sideThread } from "../side-thread.js";
import { HERMES, SHORT_ID_LENGTH, type ToolFormat } from "../tools/formats.js";
import { fitTurns } from "./fit.js";
import { Guard, MAX_TEMPLATE_VALUES, type Neutralize } from "./guard.js";
import { compileTemplate, type Render, toJson } from "./jinja.js";
import { probeTraits, type Traits, type Turn, type TurnCall } from "./traits.js";

export interface TemplateOptions {
  /** Variables such as `bos_token`. */
  specialTokens: Record<string, string>;
  neutralize: Neutralize;
  /** Absent if the model's own is not known. */
  toolFormat?: ToolFormat;
}

/** Finds the end of the last message in the rendering. Its space shows whether the template trims content. */
const END_MARK = "\ufdd1\ufdee ";
const ARGUMENT_LIMITS = { nesting: 64, values: 2 * MAX_TEMPLATE_VALUES };
/** A template cannot be paused. It takes up to a microsecond a value, and a message costs about as much as eight. */
const MOST_INLINE_VALUES = 8192;
const VALUES_PER_MESSAGE = 8;

type Variables = Parameters<Render>[0];

export class ChatTemplate {
  /** The model's own, or else the one that it is told and forced to use. */
  readonly toolFormat: ToolFormat;
  readonly #render: Render;
  readonly #largeConversations: Piscina<Variables, string>;
  readonly #knowsDeveloper: boolean;
  readonly #options: TemplateOptions;
  #probed: Traits | undefined;

  constructor(
    readonly source: string,
    options: TemplateOptions,
  ) {
    if (source.trim() === "") throw new Error("it is empty");
    this.toolFormat = options.toolFormat ?? HERMES;
    this.#render = compileTemplate(source);
    this.#largeConversations = sideThread("template/render-worker.js", source);
    this.#knowsDeveloper = /["']developer["']/.test(source);
    this.#options = options;
  }

  /** The template teaches the model a way of calling tools that `toolFormat` does not read. */
  get hasForeignCalls(): boolean {
    return this.#options.toolFormat === undefined && this.#traits.tools;
  }

  get #traits(): Traits {
    this.#probed ??= probeTraits((messages, tools) =>
      this.#render({ ...this.#options.specialTokens, messages, tools, add_generation_prompt: true }),
    );
    return this.#probed;
  }

  /** `onResume` is as in `paced`. */
  async render(conversation: Conversation, onResume?: () => void): Promise<string> {
    const guard = new Guard(this.#options.neutralize);
    const variables = await paced(this.#variables(conversation, guard), onResume);
    const isLarge = guard.values + VALUES_PER_MESSAGE * conversation.messages.length > MOST_INLINE_VALUES;
    let rendered: string;
    try {
      rendered = isLarge ? await this.#largeConversations.run(variables) : this.#render(variables);
    } catch (error) {
      throw new PromptError(`The chat template refused the messages: ${(error as Error).message}`);
    }
    return conversation.ending === "continue" ? cutAtEndMark(rendered) : rendered;
  }

  *#variables({ messages, tools = [], ending, variables }: Conversation, guard: Guard): Steps<Variables> {
    const turns: Turn[] = [];
    for (const message of messages) turns.push(yield* this.#turn(message, guard));
    if (ending === "continue") turns[turns.length - 1].content += END_MARK;
    const guardedTools = (yield* guard.value(tools, true)) as unknown[];
    const guardedVariables = (yield* guard.value(variables, false)) as Map<string, unknown>;
    return {
      ...this.#options.specialTokens,
      ...{ tools: null, documents: null, ...Object.fromEntries(guardedVariables) },
      ...(tools.length > 0 && { tools: guardedTools }),
      messages: fitTurns(turns, guardedTools, this.#traits, this.toolFormat),
      add_generation_prompt: ending === "new-turn",
    };
  }

  *#turn({ role, content, name, reasoning, calls = [], callId }: ChatMessage, guard: Guard): Steps<Turn> {
    const thoughts = yield* guard.text(reasoning, false);
    const turnCalls: TurnCall[] = [];
    for (const call of calls) turnCalls.push(yield* this.#call(call, guard));
    return {
      role: role === "developer" && !this.#knowsDeveloper ? "system" : role,
      content: yield* guard.text(content, role === "tool"),
      name: yield* guard.text(name, true),
      reasoning: thoughts,
      reasoning_content: thoughts,
      tool_calls: calls.length > 0 ? turnCalls : undefined,
      tool_call_id: callId && (yield* guard.text(this.#id(callId), true)),
    };
  }

  *#call({ id, name, arguments: given }: ToolCall, guard: Guard): Steps<TurnCall> {
    const wantsText = this.#traits.calls?.textArguments;
    const parsed = typeof given === "string" && !wantsText ? yield* readArguments(given) : given;
    const guarded = yield* guard.value(parsed, true);
    return {
      id: yield* guard.text(this.#id(id), true),
      type: "function",
      function: {
        name: yield* guard.text(name, true),
        arguments: wantsText && typeof guarded !== "string" ? toJson(guarded) : guarded,
      },
    };
  }

  #id(id: string): string {
    if (!this.toolFormat.shortIds || (id.length === SHORT_ID_LENGTH && /^[a-z\d]+$/i.test(id))) return id;
    return createHash("sha256").update(id).digest("hex").slice(0, SHORT_ID_LENGTH);
  }
}

/** What is not an object stays text: a model may have written it, and its client must be able to go on. */
function* readArguments(text: string): Steps<unknown> {
  if (text.trim() === "") return {};
  try {
    const parsed = yield* readJson(text, ARGUMENT_LIMITS);
    return typeof parsed === "object" && parsed !== null ? parsed : text;
  } catch (error) {
    if (error instanceof JsonError) return text;
    throw error;
  }
}

function cutAtEndMark(rendered: string): string {
  const end = rendered.lastIndexOf(END_MARK.trimEnd());
  if (end < 0) throw new PromptError("The chat template leaves out the last message, so it cannot be continued.");
  const text = rendered.slice(0, end);
  return rendered.startsWith(END_MARK, end) ? text : text.trimEnd();
}
