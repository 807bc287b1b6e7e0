import type { Constraint } from "../../engine/api.js";
import { type Grammar, GrammarError } from "../../grammar/grammar.js";
import type { GrammarPool } from "../../grammar/pool.js";
import { readTokenTable } from "../../grammar/token-table.js";
import type { TextModel } from "../../text/text-model.js";
import { badField } from "../errors.js";

/** The server's grammar threads. Nothing is loaded or started until a request has a format. */
export class Grammars {
  #pool: Promise<GrammarPool> | undefined;

  constructor(
    private readonly text: TextModel,
    private readonly vocabularySize: number,
  ) {}

  /** One constraint serves all of a request's sequences. `field` takes the blame that no part of the grammar does. */
  async compile(grammar: Grammar, field = blamedBy(grammar)): Promise<Constraint> {
    const { endTokens, tokenizer } = this.text;
    if (!tokenizer || endTokens.length === 0) {
      throw badField(field, "needs a model with a tokenizer and an end-of-sequence token");
    }
    this.#pool ??= this.#startPool();
    try {
      return await (await this.#pool).compile(grammar, endTokens);
    } catch (error) {
      throw error instanceof GrammarError ? badField(error.field ?? field, error.message) : error;
    }
  }

  async close(): Promise<void> {
    (await this.#pool)?.close();
  }

  async #startPool(): Promise<GrammarPool> {
    const { GrammarPool } = await import("../../grammar/pool.js");
    return new GrammarPool(await readTokenTable(this.text.vocabulary.spell, this.vocabularySize));
  }
}

function blamedBy(grammar: Grammar): string {
  if (grammar.kind === "sequence") return blamedBy(grammar.parts[grammar.parts.length - 1]);
  return "field" in grammar ? grammar.field : "structured_outputs";
}
