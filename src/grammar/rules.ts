/** Writes xgrammar's EBNF. Its character classes match single bytes, so all UTF-8 is spelled out here. */

import { CharSet, type ReadonlyDFA } from "refa";
import { GrammarError } from "./grammar.js";
import { VIRTUAL_BYTE } from "./token-table.js";

export const LAST_CODE_POINT = 0x10ffff;
const MOST_RULES = 20_000;

export function charSet(...ranges: (readonly [min: number, max: number])[]): CharSet {
  return CharSet.empty(LAST_CODE_POINT).union(ranges.map(([min, max]) => ({ min, max })));
}

/** The code points whose UTF-8 has one, two, three and four bytes. */
const UTF8_BANDS = [
  charSet([0, 0x7f]),
  charSet([0x80, 0x7ff]),
  charSet([0x800, 0xd7ff], [0xe000, 0xffff]),
  charSet([0x10000, LAST_CODE_POINT]),
];

export const ANY_CHARACTER = charSet().union(...UTF8_BANDS);

export function byteClass(ranges: readonly { min: number; max: number }[]): string {
  const hex = (byte: number): string => `\\u${byte.toString(16).padStart(4, "0")}`;
  // xgrammar turns a class of one member into that code point's UTF-8, unless the member is listed twice.
  const spell = ({ min, max }: { min: number; max: number }): string =>
    min < max ? `${hex(min)}-${hex(max)}` : hex(min).repeat(min < 0x80 ? 1 : 2);
  return `[${ranges.map(spell).join("")}]`;
}

/** Cuts a range within one band until each piece is a product of byte ranges. */
function spellRange(min: number, max: number): string[] {
  const [low, high] = [min, max].map((point) => Buffer.from(String.fromCodePoint(point)));
  for (let trailing = 1; trailing < low.length; trailing++) {
    const bits = (1 << (6 * trailing)) - 1;
    if ((min | bits) === (max | bits)) continue;
    const cut = (min & bits) !== 0 ? min | bits : (max & bits) !== bits ? (max & ~bits) - 1 : undefined;
    if (cut !== undefined) return [...spellRange(min, cut), ...spellRange(cut + 1, max)];
  }
  return [Array.from(low, (byte, at) => byteClass([{ min: byte, max: high[at] }])).join(" ")];
}

/** Alternatives that together match one character of the set. */
export function spellCharacters(set: CharSet): string[] {
  const [ascii, ...wider] = UTF8_BANDS.map((band) => set.intersect(band).ranges);
  const spellings = wider.flat().flatMap(({ min, max }) => spellRange(min, max));
  return ascii.length > 0 ? [byteClass(ascii), ...spellings] : spellings;
}

export function virtualToken(spelling: string): string {
  return `${byteClass([{ min: VIRTUAL_BYTE, max: VIRTUAL_BYTE }])} ${literal(spelling)}`;
}

export function literal(text: string): string {
  return JSON.stringify(Buffer.from(text).toString());
}

export function anyOf(options: readonly string[]): string {
  return `(${options.join(" | ")})`;
}

export function repeat(part: string, min: number, max = Infinity): string {
  if (max === 0) return '""';
  return `(${part}){${min},${max < 2 ** 31 ? max : ""}}`;
}

export class Rules {
  readonly #bodies: string[] = [];
  readonly #shared = new Map<string, string>();

  /** A name whose body comes later. The prefix keeps clear of a request's own rules. */
  declare(): string {
    if (this.#bodies.length === MOST_RULES) throw new GrammarError(`is too large: it needs over ${MOST_RULES} rules`);
    return `octavo_${this.#bodies.push('""') - 1}`;
  }

  define(name: string, body: string): string {
    this.#bodies[Number(name.slice(name.indexOf("_") + 1))] = body;
    return name;
  }

  add(body: string): string {
    return this.define(this.declare(), body);
  }

  /** Compiling costs up to a pass over the vocabulary for each state of each rule, so equal rules are made once. */
  once<T extends string | undefined>(key: string, make: () => T): T {
    const made = (this.#shared.get(key) ?? make()) as T;
    if (made !== undefined) this.#shared.set(key, made);
    return made;
  }

  /** A rule for each state, which is the form that xgrammar handles fastest. `end` follows each accepted word. */
  automaton(dfa: ReadonlyDFA, spell: (set: CharSet) => string[] = spellCharacters, end = '""'): string {
    const names = new Map([...dfa.nodes()].map((node) => [node, this.declare()]));
    for (const [node, name] of names) {
      const moves = [...node.out.invert(LAST_CODE_POINT)].flatMap(([next, set]) =>
        spell(set).map((spelling) => `${spelling} ${names.get(next)}`),
      );
      this.define(name, [...(dfa.finals.has(node) ? [end] : []), ...moves].join(" | "));
    }
    return names.get(dfa.initial) as string;
  }

  toString(): string {
    return this.#bodies.map((body, index) => `octavo_${index} ::= ${body}\n`).join("");
  }
}
