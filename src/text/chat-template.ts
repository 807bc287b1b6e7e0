import { Template } from "@huggingface/jinja";
import { PromptError } from "./errors.js";

export interface ChatMessage {
  role: "system" | "developer" | "user" | "assistant";
  content: string;
  name?: string;
  reasoning?: string;
}

export interface Conversation {
  messages: ChatMessage[];
  /** How the prompt ends: opening the assistant's turn, inside the last message, or after it. */
  ending: "new-turn" | "continue" | "closed";
  /** Further template variables, such as `enable_thinking`. */
  variables: Record<string, unknown>;
}

/** Finds the end of the last message in the rendering. Its space shows whether the template trims content. */
const END_MARK = "\ufdd1\ufdee ";

export class ChatTemplate {
  readonly #template: Template;
  readonly #knowsDeveloper: boolean;
  readonly #specialTokens: Record<string, string>;
  readonly #neutralize: (text: string) => string;

  /** `specialTokens` are variables such as `bos_token`; `neutralize` is applied to every string of a conversation. */
  constructor(source: string, specialTokens: Record<string, string>, neutralize: (text: string) => string) {
    if (source.trim() === "") throw new Error("it is empty");
    // Python's Jinja reads every line ending as \n.
    this.#template = new Template(source.replace(/\r\n?/g, "\n"));
    this.#knowsDeveloper = /["']developer["']/.test(source);
    this.#specialTokens = specialTokens;
    this.#neutralize = neutralize;
  }

  render({ messages, ending, variables }: Conversation): string {
    const turns = messages.map(({ role, content, name, reasoning }, index) => ({
      role: role === "developer" && !this.#knowsDeveloper ? "system" : role,
      content: ending === "continue" && index === messages.length - 1 ? content + END_MARK : content,
      ...(name === undefined ? {} : { name }),
      ...(reasoning === undefined ? {} : { reasoning, reasoning_content: reasoning }),
    }));
    const untrusted = { tools: null, documents: null, ...variables, messages: turns };
    let rendered: string;
    try {
      rendered = this.#template.render({
        ...this.#specialTokens,
        ...(mapStrings(untrusted, this.#neutralize) as object),
        add_generation_prompt: ending === "new-turn",
      });
    } catch (error) {
      throw new PromptError(`The chat template refused the messages: ${(error as Error).message}`);
    }
    return ending === "continue" ? cutAtEndMark(rendered) : rendered;
  }
}

function cutAtEndMark(rendered: string): string {
  const end = rendered.lastIndexOf(END_MARK.trimEnd());
  if (end < 0) throw new PromptError("The chat template leaves out the last message, so it cannot be continued.");
  const text = rendered.slice(0, end);
  return rendered.startsWith(END_MARK, end) ? text : text.trimEnd();
}

function mapStrings(value: unknown, change: (text: string) => string): unknown {
  if (typeof value === "string") return change(value);
  if (Array.isArray(value)) return value.map((item) => mapStrings(item, change));
  if (typeof value !== "object" || value === null) return value;
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [change(key), mapStrings(item, change)]));
}
