import type { CharSet, DFA } from "refa";
import { containing, intersect, matching, withLength } from "./automata.js";
import { FORMATS, FREE_FORMATS } from "./formats.js";
import { GrammarError } from "./grammar.js";
import { ANY_CHARACTER, charSet, literal, type Rules, spellCharacters, virtualToken } from "./rules.js";
import { countRange, type FlatPart, refuse, valuesOf } from "./schema-parts.js";
import { type LengthRange, SPELLED_MAX, SPELLED_MIN } from "./string-lengths.js";
import { MOST_PROBES, probeSpelling } from "./token-table.js";

const QUOTE = literal('"');
const NEEDS_ESCAPE = charSet([0, 0x1f], [0x22, 0x22], [0x5c, 0x5c]);
const PLAIN = spellCharacters(ANY_CHARACTER.without(NEEDS_ESCAPE));
const HEX = "[0-9a-fA-F]";
/** Never half a surrogate pair. */
const ESCAPE = `["\\\\/bfnrt] | "u" ([0-9a-ce-fA-CE-F] ${HEX} | [dD] [0-7]) ${HEX} ${HEX}`;
const ESCAPED_PAIR = `"u" [dD] [89abAB] ${HEX} ${HEX} "\\\\u" [dD] [c-fC-F] ${HEX} ${HEX}`;

function spellInString(set: CharSet): string[] {
  const escapes = [...set.intersect(NEEDS_ESCAPE).characters()].map((code) =>
    literal(JSON.stringify(String.fromCharCode(code)).slice(1, -1)),
  );
  return [...spellCharacters(set.without(NEEDS_ESCAPE)), ...escapes];
}

function blaming(part: FlatPart, keyword: string, build: () => DFA): DFA {
  try {
    return build();
  } catch (error) {
    throw refuse(part, keyword, `cannot be used: ${(error as Error).message}`);
  }
}

export function readPattern(part: FlatPart, keyword: string, pattern: string): DFA {
  return blaming(part, keyword, () => containing(pattern));
}

function languagesOf(part: FlatPart, patterned: boolean): DFA[] {
  const { pattern, format } = part.schema;
  const languages = pattern === undefined ? [] : [readPattern(part, "pattern", pattern)];
  const formatPattern = FORMATS.get(format);
  if (formatPattern) return [...languages, matching(formatPattern)];
  // zod gives each format of its own a pattern that defines it.
  if (format === undefined || FREE_FORMATS.has(format) || patterned) return languages;
  throw refuse(part, "format", `cannot be enforced: the formats are ${[...FORMATS.keys()].join(", ")}`);
}

export class JsonStrings {
  /** Each probe's range, as string-lengths.ts describes. */
  readonly counted: LengthRange[] = [];

  constructor(private readonly rules: Rules) {}

  /** Undefined if no string meets all the parts. */
  rule(parts: readonly FlatPart[]): string | undefined {
    const [min, max] = countRange(parts, "Length");
    if (min > max) return undefined;
    const shapes = parts.filter(({ schema }) => "pattern" in schema || "format" in schema);
    const key = JSON.stringify(["string", min, max, shapes.map(({ schema }) => [schema.pattern, schema.format])]);
    return this.rules.once(key, () => {
      const languages = shapes.flatMap((part) => languagesOf(part, valuesOf(shapes, "pattern").length > 0));
      if (languages.length === 0) return `${QUOTE} ${this.#ofLength(min, max)}`;
      const keyword = "pattern" in shapes[0].schema ? "pattern" : "format";
      const dfa = blaming(shapes[0], keyword, () => withLength(languages.reduce(intersect), min, max));
      return dfa.isEmpty ? undefined : `${QUOTE} ${this.rules.automaton(dfa, spellInString, QUOTE)}`;
    });
  }

  /** What follows the opening quote. */
  #ofLength(min: number, max: number): string {
    const { rules } = this;
    const extras = [`"\\\\" ${rules.once("escape", () => rules.add(ESCAPE))}`];
    const then = (next: string, more: string[] = []): string =>
      [...PLAIN, ...extras, ...more].map((character) => `${character} ${next}`).join(" | ");
    const endless = (more: string[] = []): string => {
      const name = rules.declare();
      return rules.define(name, `${QUOTE} | ${then(name, more)}`);
    };

    let rest = QUOTE;
    let key = "closing";
    if (max <= SPELLED_MAX) {
      for (let optional = 1; optional <= max - min; optional++) {
        key = `up to ${optional}`;
        rest = rules.once(key, () => rules.add(`${QUOTE} | ${then(rest)}`));
      }
    } else if (max === Infinity && min <= SPELLED_MIN) {
      key = "endless";
      rest = rules.once(key, () => endless([`"\\\\" ${rules.add(ESCAPED_PAIR)}`]));
    } else {
      if (this.counted.length === MOST_PROBES) {
        throw new GrammarError(`has over ${MOST_PROBES} different pairs of "minLength" and "maxLength"`);
      }
      key = virtualToken(probeSpelling(this.counted.push({ min, max }) - 1));
      extras.push(key);
      rest = endless();
    }
    for (let needed = 1; needed <= (max <= SPELLED_MAX ? min : Math.min(min, SPELLED_MIN)); needed++) {
      rest = rules.once(`${needed} before ${key}`, () => rules.add(then(rest)));
    }
    return rest;
  }
}
