import type { Constraint } from "../../engine/api.js";
import { type Grammar, GrammarError } from "../../grammar/grammar.js";
import type { GrammarPool } from "../../grammar/pool.js";
import { readTokenTable } from "../../grammar/token-table.js";
import { badField } from "../errors.js";
import type { ServedModel } from "../service.js";

export interface ReasoningMarkers {
  /** Given when the model may open its reasoning itself; absent when the prompt has opened it. */
  start?: string;
  end: string;
}

/** Leaves the reasoning free, and holds what follows it to the grammar. */
export function afterReasoning(grammar: Grammar, { start, end }: ReasoningMarkers): Grammar {
  const rest: Grammar[] = [{ kind: "until", marker: end }, { kind: "space" }];
  if (start === undefined) return { kind: "sequence", parts: [...rest, grammar] };
  const reasoning: Grammar = { kind: "sequence", parts: [{ kind: "marker", text: start }, ...rest] };
  return { kind: "sequence", parts: [{ kind: "repeat", part: reasoning, min: 0, max: 1 }, grammar] };
}

type Model = Pick<ServedModel, "engine" | "text">;

const pools = new WeakMap<Model["text"], Promise<GrammarPool>>();

async function startPool({ engine, text }: Model): Promise<GrammarPool> {
  const { GrammarPool } = await import("../../grammar/pool.js");
  return new GrammarPool(await readTokenTable(text.vocabulary.spell, engine.info.vocabularySize));
}

/** One constraint serves all of a request's sequences. `field` takes the blame that no part of the grammar does. */
export async function compileConstraint(
  model: Model,
  grammar: Grammar,
  field = blamedBy(grammar),
): Promise<Constraint> {
  const { engine, text } = model;
  const endTokens = text.endTokens.filter((token) => token >= 0 && token < engine.info.vocabularySize);
  if (!text.tokenizer || endTokens.length === 0) {
    throw badField(field, "needs a model with a tokenizer and an end-of-sequence token");
  }
  const pool = pools.get(text) ?? startPool(model);
  pools.set(text, pool);
  try {
    return await (await pool).compile(grammar, endTokens);
  } catch (error) {
    throw error instanceof GrammarError ? badField(error.field ?? field, error.message) : error;
  }
}

function blamedBy(grammar: Grammar): string {
  if (grammar.kind === "sequence") return blamedBy(grammar.parts[grammar.parts.length - 1]);
  return "field" in grammar ? grammar.field : "structured_outputs";
}
