/** Parsers for the values of flags. */

import { InvalidArgumentError, Option } from "commander";
import { isJsonObject, type JsonObject, tryJson } from "../checkpoint/json.js";

type Parser<T> = (text: string) => T;

const SUFFIXES: Readonly<Record<string, number>> = { "": 1, k: 1e3, K: 2 ** 10, m: 1e6, M: 2 ** 20 };

/** The first choice is the default. */
export function choice(flags: string, description: string, choices: string[]): Option {
  return new Option(flags, description).choices(choices).default(choices[0]);
}

export function numberWhere(isValid: (value: number) => boolean, expected: string): Parser<number> {
  return (text) => {
    const [, digits, suffix] = /^(\d*\.?\d+)([kKmM]?)$/.exec(text.trim()) ?? [];
    // Rounded, because 4.02 * 1000 is not quite 4020.
    const value = Number((Number(digits) * SUFFIXES[suffix]).toPrecision(15));
    if (Number.isNaN(value) || !isValid(value)) throw new InvalidArgumentError(`Expected ${expected}.`);
    return value;
  };
}

/** As in vLLM, 32k is 32,000 and 32K is 32,768. */
export function integerFrom(least: number, most = 2 ** 31 - 1): Parser<number> {
  const isValid = (value: number): boolean => Number.isInteger(value) && value >= least && value <= most;
  return numberWhere(isValid, `a whole number from ${least} to ${most}`);
}

export function jsonObject(text: string): JsonObject {
  const value = tryJson(text);
  if (!isJsonObject(value)) throw new InvalidArgumentError("Expected a JSON object.");
  return value;
}

function merge(earlier: unknown, later: unknown): unknown {
  if (!isJsonObject(earlier) || !isJsonObject(later)) return later;
  const merged = Object.entries(later).map(([key, value]) => [key, merge(earlier[key], value)]);
  return { ...earlier, ...Object.fromEntries(merged) };
}

/** For a flag that may be given several times. */
export function mergedJson(text: string, earlier?: JsonObject): JsonObject {
  return merge(earlier, jsonObject(text)) as JsonObject;
}

/** For a flag that takes several words, each of which may hold several values. */
export function listOf<T>(split: Parser<T[]>): (text: string, earlier?: T[]) => T[] {
  return (text, earlier = []) => [...earlier, ...split(text)];
}
