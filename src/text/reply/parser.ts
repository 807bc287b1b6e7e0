import { randomUUID } from "node:crypto";
import type { Tool } from "../conversation.js";
import type { Steps } from "../pacing.js";
import { type CallSink, SHORT_ID_LENGTH, type ToolFormat } from "../tools/formats.js";
import { appendPart, type Call, type Part } from "./parts.js";
import type { Reasoning } from "./reasoning.js";
import { Scanner } from "./scanner.js";

/** The calls that a reply may make. */
export interface CallRules {
  format: ToolFormat;
  tools: readonly Tool[];
  /** Otherwise calls after the first are dropped. */
  parallel: boolean;
  /** A grammar spells the calls, so nothing in them is a model's slip. */
  enforced: boolean;
  /** The reply is calls or an answer, so a marker inside an answer is part of it. */
  exclusive: boolean;
}

export interface ReplyRules {
  reasoning?: Reasoning;
  calls?: CallRules;
}

/** Splits a reply into reasoning, text and calls as it is written. Streamed and whole replies both go through it. */
export class ReplyParser {
  /** While this is set, what is pushed is reasoning. */
  isReasoning: boolean;
  callCount = 0;
  /** Spellings that must reach `push` even if they are special tokens. */
  readonly markers: readonly string[];
  readonly #scanner = new Scanner();
  readonly #reader: Steps;
  #parts: Part[] = [];
  /** White space that is dropped if a marker comes next. */
  #heldSpace = "";
  #latest: Part["kind"] | undefined;

  constructor({ reasoning, calls }: ReplyRules) {
    this.isReasoning = reasoning?.open ?? false;
    this.markers = [...(reasoning ? [reasoning.start, reasoning.end] : []), ...(calls?.format.markers ?? [])];
    this.#reader = this.#read(reasoning, calls);
  }

  push(text: string): void {
    this.#scanner.text += text;
    this.#reader.next();
  }

  end(cutOff = false): void {
    this.#scanner.ended = true;
    this.#scanner.cutOff = cutOff;
    this.#reader.next();
  }

  /** What has become certain since the last call. */
  take(): Part[] {
    const parts = this.#parts;
    this.#parts = [];
    return parts;
  }

  *#read(reasoning: Reasoning | undefined, calls: CallRules | undefined): Steps {
    if (reasoning) yield* this.#readReasoning(reasoning);
    if (calls) yield* this.#readAnswer(calls);
    else yield* this.#scanner.until([], (text) => this.#add({ kind: "text", text }));
  }

  *#readReasoning({ start, end, open }: Reasoning): Steps {
    const scanner = this.#scanner;
    const opens = yield* scanner.acceptAfterSpace(start);
    if (!opens && !open) return;
    this.isReasoning = true;
    if (opens) yield* scanner.space();
    yield* scanner.until([end], (text) => this.#write("reasoning", text));
    this.isReasoning = false;
    this.#heldSpace = "";
    yield* scanner.space();
  }

  *#readAnswer(rules: CallRules): Steps {
    const { format, enforced, exclusive } = rules;
    const openers = enforced ? format.openers.slice(0, 1) : format.openers;
    const sink = this.#callSink(rules);
    const write = (text: string): void => this.#write("text", text);
    if (format.unmarked) yield* this.#readCalls(format, "", sink);
    while (true) {
      const opener = yield* this.#scanner.until(openers, write);
      if (opener === undefined) break;
      if (!exclusive || this.#latest !== "text") yield* this.#readCalls(format, opener, sink);
      else write(opener);
    }
    if (this.#heldSpace !== "" && this.#latest !== "call") this.#add({ kind: "text", text: this.#heldSpace });
  }

  /** What turns out not to be a call is text, so that nothing the model wrote is lost. */
  *#readCalls(format: ToolFormat, opener: string, sink: CallSink): Steps {
    const scanner = this.#scanner;
    scanner.recording = opener;
    if (!(yield* format.read(scanner, sink, opener))) this.#write("text", scanner.recording);
    scanner.recording = undefined;
  }

  #callSink({ format, tools, parallel, enforced }: CallRules): CallSink {
    let call: Call | undefined;
    let hasArguments = false;
    const write = (text: string): void => {
      hasArguments ||= text !== "";
      if (call && text !== "") this.#add({ kind: "call", text, call, opens: false });
    };
    return {
      enforced,
      toolNamed: (name) => tools.find((tool) => tool.function.name === name),
      open: (name) => {
        this.#heldSpace = "";
        hasArguments = false;
        call = parallel || this.callCount === 0 ? { index: this.callCount++, id: newId(format), name } : undefined;
        if (call) this.#add({ kind: "call", text: "", call, opens: true });
      },
      write,
      close: () => {
        if (!hasArguments && !this.#scanner.cutOff) write("{}");
        this.#scanner.recording = "";
      },
    };
  }

  #write(kind: "text" | "reasoning", text: string): void {
    const words = text.trimEnd();
    if (words !== "") {
      this.#add({ kind, text: this.#heldSpace + words });
      this.#heldSpace = "";
    }
    this.#heldSpace += text.slice(words.length);
  }

  #add(part: Part): void {
    this.#latest = part.kind;
    appendPart(this.#parts, part);
  }
}

function newId({ shortIds }: ToolFormat): string {
  const random = randomUUID().replaceAll("-", "");
  return shortIds ? random.slice(-SHORT_ID_LENGTH) : `call_${random}`;
}
