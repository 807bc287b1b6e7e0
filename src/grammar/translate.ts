import type { CharSet } from "refa";
import { matching, parseClass } from "./automata.js";
import { type Grammar, GrammarError } from "./grammar.js";
import { JsonSchema } from "./json-schema.js";
import { JsonStrings } from "./json-strings.js";
import { anyOf, byteClass, charSet, literal, Rules, repeat, spellCharacters, virtualToken } from "./rules.js";
import type { LengthRange } from "./string-lengths.js";
import { specialSpelling, VIRTUAL_BYTE } from "./token-table.js";

export interface Translation {
  ebnf: string;
  root: string;
  counted: LengthRange[];
  /** The field that holds the request's own rules, which only xgrammar can fault. */
  ebnfField?: string;
}

/** Enough to indent, and too little to fill a reply with. */
const INDENT = '"\\n" "\\n"? [ \\t]{0,20}';
/** GBNF's strings, comments and character classes. */
const GBNF_QUOTED = /"(?:\\.|[^"\\])*"|#.*|\[(?:\\.|[^\]\\])*\]/g;

class Translator {
  readonly rules = new Rules();
  readonly strings = new JsonStrings(this.rules);
  /** A list of calls names its tools' grammars twice, and their rules are made once. */
  readonly #translated = new Map<Grammar, string>();
  own: { source: string; field: string } | undefined;

  constructor(private readonly specialTokens: ReadonlyMap<string, number>) {}

  expression(grammar: Grammar): string {
    try {
      const expression = this.#translated.get(grammar) ?? this.#expression(grammar);
      this.#translated.set(grammar, expression);
      return expression;
    } catch (error) {
      if (!("field" in grammar)) throw error;
      const { message } = error as Error;
      throw new GrammarError(error instanceof GrammarError ? message : `cannot be used: ${message}`, grammar.field);
    }
  }

  #expression(grammar: Grammar): string {
    const { rules } = this;
    switch (grammar.kind) {
      case "text":
        return literal(grammar.text);
      case "marker":
        return this.#special(grammar.text) ?? literal(grammar.text);
      case "until":
      case "without":
        return rules.once(`${grammar.kind} ${grammar.marker}`, () => this.#freeText(grammar.kind, grammar.marker));
      case "space":
        // Half the vocabulary starts with a space. In a shared rule, those tokens would be tried again for every mask.
        return anyOf(['""', '" "', rules.once("indent", () => rules.add(INDENT))]);
      case "json":
        return new JsonSchema(grammar.schema, rules, this.strings, this.#expression({ kind: "space" })).rootRule();
      case "jsonText":
        return this.#expression({ ...grammar, kind: "json", schema: JSON.parse(grammar.source) });
      case "regex": {
        const dfa = matching(grammar.pattern);
        if (dfa.isEmpty) throw new GrammarError("matches no text");
        return rules.automaton(dfa);
      }
      case "ebnf":
        this.own = { source: grammar.source.replace(GBNF_QUOTED, spellClassInBytes), field: grammar.field };
        return "root";
      case "sequence":
        return `(${grammar.parts.map((part) => this.expression(part)).join(" ") || '""'})`;
      case "choice":
        return anyOf(grammar.options.map((option) => this.expression(option)));
      case "repeat":
        return repeat(this.expression(grammar.part), grammar.min, grammar.max);
    }
  }

  #special(spelling: string): string | undefined {
    const token = this.specialTokens.get(spelling);
    return token === undefined ? undefined : virtualToken(specialSpelling(token));
  }

  /** State n has just seen the marker's first n bytes. Parsers read text, so a special token's spelling counts too. */
  #freeText(kind: "until" | "without", marker: string): string {
    const bytes = Buffer.from(marker);
    const states = Array.from(bytes, () => this.rules.declare());
    const ending = kind === "without" ? '""' : this.#special(marker);
    for (const [seen, name] of states.entries()) {
      const moves = new Map<number, CharSet>();
      for (let byte = 0; byte < VIRTUAL_BYTE; byte++) {
        const text = Buffer.from([...bytes.subarray(0, seen), byte]);
        let next = text.length;
        while (next > 0 && !text.subarray(-next).equals(bytes.subarray(0, next))) next--;
        moves.set(next, charSet([byte, byte]).union(moves.get(next) ?? []));
      }
      if (kind === "without") moves.delete(bytes.length);
      const options = [...moves].map(([next, set]) => `${byteClass(set.ranges)} ${states[next] ?? ""}`);
      this.rules.define(name, [...(ending ? [ending] : []), ...options].join(" | "));
    }
    return states[0];
  }
}

function spellClassInBytes(quoted: string): string {
  if (!quoted.startsWith("[")) return quoted;
  const set = parseClass(quoted.replace(/\\(?:U([\da-fA-F]{8})|.)/g, (all, hex) => (hex ? `\\u{${hex}}` : all)));
  const spellings = set ? spellCharacters(set) : [];
  if (spellings.length === 0) throw new GrammarError("has a character class that matches nothing");
  return spellings.length === 1 && !spellings[0].includes(" ") ? spellings[0] : anyOf(spellings);
}

export function translate(grammar: Grammar, specialTokens: ReadonlyMap<string, number>): Translation {
  const translator = new Translator(specialTokens);
  const root = translator.rules.add(translator.expression(grammar));
  const { own, rules, strings } = translator;
  // The request's own rules come first, so that errors give its line numbers.
  return { ebnf: `${own?.source ?? ""}\n${rules}`, root, counted: strings.counted, ebnfField: own?.field };
}
