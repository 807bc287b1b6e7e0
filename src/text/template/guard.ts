import { PromptError } from "../errors.js";
import { NumberLiteral, writtenEntries } from "../json-reader.js";
import type { Steps } from "../pacing.js";

/** Marks text so that it encodes as plain text. With `isToolData`, that holds for tags such as <tool_call> too. */
export type Neutralize = (text: string, isToolData: boolean) => Steps<string>;

/** They are copied to the thread that renders them in one go. docs/api.md gives the same figure. */
export const MAX_TEMPLATE_VALUES = 50_000;

/** Copies what one request gives its template, so that none of its text can act as a control token. */
export class Guard {
  /** How many have passed. */
  values = 0;
  readonly #neutralize: Neutralize;

  constructor(neutralize: Neutralize) {
    this.#neutralize = neutralize;
  }

  *text<Text extends string | undefined>(text: Text, isToolData: boolean): Steps<Text> {
    return text && ((yield* this.#neutralize(text, isToolData)) as Text);
  }

  /** Objects become maps, which keep the order that their keys were written in. */
  *value(value: unknown, isToolData: boolean): Steps<unknown> {
    if (++this.values > MAX_TEMPLATE_VALUES) {
      throw new PromptError(
        `The tools, the arguments of calls and the template's variables hold more than ${MAX_TEMPLATE_VALUES} values.`,
      );
    }
    if (typeof value === "string") return yield* this.text(value, isToolData);
    if (typeof value !== "object" || value === null || value instanceof NumberLiteral) return value;
    const members = new Map<string, unknown>();
    for (const [key, member] of writtenEntries(value)) {
      members.set(yield* this.text(key, isToolData), yield* this.value(member, isToolData));
    }
    return Array.isArray(value) ? [...members.values()] : members;
  }
}
