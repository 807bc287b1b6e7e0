/** What a reply may be. `field` is the request field to blame when that part cannot be enforced. */
export type Grammar =
  | { kind: "text"; text: string }
  /** The special token with this spelling, or else the text. */
  | { kind: "marker"; text: string }
  /** Anything, up to and including the first such marker. */
  | { kind: "until"; marker: string }
  /** Any text, or none, that does not hold the marker. */
  | { kind: "without"; marker: string }
  /** Optional, and capped. */
  | { kind: "space" }
  /** One JSON value, with no white space round it. */
  | { kind: "json"; schema: unknown; field: string }
  /** The same, from the text of a schema, which no limit on a body's values has bounded. */
  | { kind: "jsonText"; source: string; field: string }
  | { kind: "regex"; pattern: string; field: string }
  /** GBNF with a rule named root. At most one in a grammar. */
  | { kind: "ebnf"; source: string; field: string }
  | { kind: "sequence"; parts: readonly Grammar[] }
  | { kind: "choice"; options: readonly Grammar[] }
  | { kind: "repeat"; part: Grammar; min: number; max?: number };

/** A grammar that is invalid or cannot be enforced. The message continues a sentence that starts with the field. */
export class GrammarError extends Error {
  constructor(
    problem: string,
    readonly field?: string,
  ) {
    super(problem);
  }
}
