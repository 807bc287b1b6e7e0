import { DFA, NFA } from "refa";
import { complement, intersect, matching } from "./automata.js";

/** Digits are capped, like white space, and so every number is finite as a double. */
export const ANY_INTEGER = "-?(0|[1-9]\\d{0,19})";
export const ANY_NUMBER = `${ANY_INTEGER}(\\.\\d{1,20})?([eE][+-]?\\d\\d?)?`;

/** The nearest double above (1) or below (-1). */
export function nextDouble(value: number, direction: 1 | -1): number {
  if (value === 0) return direction * Number.MIN_VALUE;
  const double = Float64Array.of(value);
  new BigInt64Array(double.buffer)[0] += BigInt(direction * Math.sign(value));
  return double[0];
}

/** The plain decimals above a bound that is not negative, or from it on. */
function above(bound: number, inclusive: boolean): DFA {
  const digits = { useGrouping: false, maximumSignificantDigits: 21 };
  const [whole, fraction = ""] = Math.min(bound, 1e21).toLocaleString("en-US", digits).split(".");
  const anyFraction = "(\\.\\d+)?";
  const greaterAt = (text: string, at: number): string => `${text.slice(0, at)}[^\\D0-${text[at]}]`;
  const options = [
    `\\d{${whole.length + 1},}${anyFraction}`,
    ...Array.from(whole, (_, at) => `${greaterAt(whole, at)}\\d{${whole.length - at - 1}}${anyFraction}`),
    // A number has at most 20 decimals, so later ones cannot decide.
    ...Array.from(fraction.slice(0, 20), (_, at) => `${whole}\\.${greaterAt(fraction, at)}\\d*`),
  ];
  if (fraction.length <= 20) {
    options.push(`${whole}\\.${fraction}0*[1-9]\\d*`);
    if (inclusive) options.push(fraction ? `${whole}\\.${fraction}0*` : `${whole}(\\.0+)?`);
  }
  return matching(options.join("|"));
}

function magnitudes(min: number, max: number, integers: boolean): DFA {
  const all = matching(`(0|[1-9]\\d{0,19})${integers ? "" : "(\\.\\d{1,20})?"}`);
  if (max < 0) return DFA.empty(all);
  return intersect(intersect(all, above(Math.max(0, min), true)), complement(above(Math.abs(max), false)));
}

/** The numbers from `min` to `max`, written with no exponent. */
export function numbersBetween(min: number, max: number, integers: boolean): DFA {
  const numbers = NFA.fromFA(magnitudes(Math.max(-max, Number.MIN_VALUE), -min, integers));
  numbers.prepend(matching("-"));
  numbers.union(magnitudes(min, max, integers));
  return intersect(numbers, DFA.all(numbers));
}
