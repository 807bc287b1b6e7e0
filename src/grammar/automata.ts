/** Regular expressions as minimal automata, which can be intersected and have no dead ends. */

import {
  type CharSet,
  type Concatenation,
  DFA,
  type Element,
  JS,
  NFA,
  type NoParent,
  type TransitionIterable,
} from "refa";
import { ANY_CHARACTER, LAST_CODE_POINT } from "./rules.js";

type Elements = readonly NoParent<Element>[];
type Alternatives = readonly NoParent<Concatenation>[];

const ALPHABET = { maxCharacter: LAST_CODE_POINT };
/** Lengths are counted in states. Where a bound would need more than this many, a tighter one stands in. */
const STATE_BUDGET = 256;
const TIGHTER_LENGTHS = [255, 128, 64, 48, 32, 24, 16];

export function intersect<L, R>(left: TransitionIterable<L>, right: TransitionIterable<R>): DFA {
  const dfa = DFA.fromIntersection(left, right);
  dfa.minimize();
  return dfa;
}

export function complement<T>(automaton: TransitionIterable<T>): DFA {
  const dfa = DFA.fromFA(automaton);
  dfa.complement();
  return dfa;
}

function anyText(min = 0, max = Infinity): NFA {
  const nfa = NFA.fromCharSet(ANY_CHARACTER);
  nfa.quantify(min, max);
  return nfa;
}

function parse(pattern: string): Alternatives {
  // Unicode mode refuses needless escapes and [\w-.], which Python and older JavaScript take.
  const source = pattern
    .replace(/\\([^a-zA-Z\d])/gu, (_, symbol: string) => `\\u{${symbol.codePointAt(0)?.toString(16)}}`)
    .replace(/(\\[dsw])-/gi, "$1\\x2d");
  const { expression } = JS.Parser.fromLiteral({ source, flags: "u" }).parse({ backreferences: "throw" });
  return expression.alternatives;
}

/** The characters of one class, such as [^a-z]. */
export function parseClass(source: string): CharSet | undefined {
  const element = parse(source)[0]?.elements[0];
  return element?.type === "CharacterClass" ? element.characters : undefined;
}

function holds(element: NoParent<Element>, wanted: (element: NoParent<Element>) => boolean): boolean {
  const inner = "alternatives" in element ? element.alternatives : [];
  return wanted(element) || inner.some(({ elements }) => elements.some((child) => holds(child, wanted)));
}

const isAssertion = (element: NoParent<Element>): boolean => element.type === "Assertion";

/** The parser spells ^ as (?<![^]). */
function isCaret(element: NoParent<Element>): boolean {
  if (element.type !== "Assertion" || element.kind !== "behind" || !element.negate) return false;
  const [only, ...more] = element.alternatives.flatMap(({ elements }) => elements);
  return more.length === 0 && only?.type === "CharacterClass" && only.characters.isAll;
}

function eitherBefore(alternatives: Alternatives, rest: NFA, atStart: boolean): NFA {
  const union = NFA.empty(ALPHABET);
  for (const { elements } of alternatives) union.union(before(elements, rest, atStart));
  return union;
}

/** The elements and then `rest`. It goes from right to left, so that a lookahead is an intersection. */
function before(elements: Elements, rest: NFA, atStart: boolean): NFA {
  let language = rest.copy();
  for (const [index, element] of [...elements.entries()].reverse()) {
    const isFirst = atStart && elements.slice(0, index).every(isAssertion);
    if (!holds(element, isAssertion)) {
      language.prepend(NFA.fromRegex(element, ALPHABET));
    } else if (element.type === "Alternation") {
      language = eitherBefore(element.alternatives, language, isFirst);
    } else if (element.type === "Quantifier" && element.min === 0 && element.max === 1) {
      language.union(eitherBefore(element.alternatives, language, isFirst));
    } else if (element.type === "Assertion" && element.kind === "ahead") {
      const ahead = eitherBefore(element.alternatives, NFA.all(ALPHABET), isFirst);
      language = NFA.fromFA(intersect(language, element.negate ? complement(ahead) : DFA.fromFA(ahead)));
    } else if (!(isFirst && isCaret(element))) {
      throw new Error("lookbehind, \\b, ^ after the start and repeated assertions are not supported");
    }
  }
  return language;
}

/** The texts that match from end to end. */
export function matching(pattern: string): DFA {
  return intersect(eitherBefore(parse(pattern), NFA.emptyWord(ALPHABET), true), anyText());
}

/** The texts that hold a match, as JSON Schema's patterns mean it. */
export function containing(pattern: string): DFA {
  const union = NFA.empty(ALPHABET);
  for (const { elements } of parse(pattern)) {
    const language = before(elements, anyText(), true);
    if (!elements.some((element) => holds(element, isCaret))) language.prepend(anyText());
    union.union(language);
  }
  return intersect(union, anyText());
}

export function accepts(dfa: DFA, text: string): boolean {
  return dfa.test(Array.from(text, (character) => character.codePointAt(0) as number));
}

/** Some or all of the words with a length in the range, and at least one if there are any of up to 255 characters. */
export function withLength(dfa: DFA, min: number, max: number): DFA {
  if (max === Infinity) return intersect(dfa, anyText(min));
  const budget = Math.max(STATE_BUDGET, dfa.countNodes());
  const longest = Math.min(max, Math.max(min, TIGHTER_LENGTHS[0]));
  let fitted = intersect(dfa, anyText(min, longest));
  for (const length of TIGHTER_LENGTHS.filter((tighter) => tighter >= min && tighter < longest)) {
    if (fitted.countNodes() <= budget) break;
    const shorter = intersect(dfa, anyText(min, length));
    if (!shorter.isEmpty) fitted = shorter;
  }
  return fitted;
}
