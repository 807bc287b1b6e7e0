import type { Constraint } from "../../engine/api.js";
import type { Grammar } from "../../grammar/grammar.js";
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

/** One constraint serves all of a request's sequences. `field` takes the blame that no part of the grammar does. */
export async function compileConstraint(
  _model: Pick<ServedModel, "engine" | "text">,
  _grammar: Grammar,
  field = "response_format",
): Promise<Constraint> {
  throw badField(field, "is not supported by this server");
}
