/**
 * JSON.parse cannot be paused, and it loses what Python keeps and a prompt then shows: 1.0 as against 1, the digits of
 * a long integer, and the place of a key such as "2". This reader builds the same values, and notes those beside them.
 */

import type { Steps } from "./pacing.js";

export interface JsonLimits {
  nesting: number;
  /** Strings, objects, arrays and noted numbers: each costs far more than its few bytes suggest. */
  values: number;
}

/** The message continues a sentence whose subject is the text. */
export class JsonError extends Error {
  override name = "JsonError";
}

/** A number as it was written, where JavaScript would spell it as another. */
export class NumberLiteral {
  constructor(readonly numberText: string) {}
}

type Container = Record<string | number, unknown>;

const literals = new WeakMap<object, Map<string, NumberLiteral>>();
const keyOrders = new WeakMap<object, Set<string>>();

/** Like Object.entries, but as the object or array was written. */
export function* writtenEntries(container: object): Generator<[string, unknown]> {
  const numbers = literals.get(container);
  const keys = Array.isArray(container) ? container.keys() : (keyOrders.get(container) ?? Object.keys(container));
  for (const key of keys) yield [String(key), numbers?.get(String(key)) ?? (container as Container)[key]];
}

export function* readJson(text: string, limits: JsonLimits): Steps<unknown> {
  return yield* new Reader(text, limits).document();
}

/** An array is copied in one go as it grows. This many ids still fill a context of a million tokens. */
const MAX_ITEMS = 2 ** 20;
const CHARACTERS_PER_STEP = 16_384;
const SCALAR = /-?(?:0|[1-9]\d{0,999})(?:\.\d{1,999})?(?:[eE][+-]?\d{1,999})?|true|false|null/y;
/** Token ids, each with its comma, which JSON.parse reads many times as fast. */
const ID_RUN = /(?:[ \n]{0,16}(?:0|[1-9]\d{0,8}),){8,1024}/y;
/** A bounded stretch of a string that does not end inside an escape. */
const STRING_PIECE = /(?:[^"\\]{1,128}|\\u[^"]{4}|\\.){1,128}/sy;
const WORDS: Record<string, unknown> = { t: true, f: false, n: null };

class Reader {
  readonly #text: string;
  readonly #limits: JsonLimits;
  #at = 0;
  #pauseAt = CHARACTERS_PER_STEP;
  #values = 0;

  constructor(text: string, limits: JsonLimits) {
    this.#text = text;
    this.#limits = limits;
  }

  *document(): Steps<unknown> {
    const value = this.#scalarIsNext() ? this.#scalar({}, 0) : yield* this.#compound(0);
    if (this.#peek() !== undefined) throw this.#unexpected();
    return value;
  }

  *#compound(depth: number): Steps<unknown> {
    if (this.#peek() === '"') return yield* this.#string();
    if (depth === this.#limits.nesting) throw new JsonError(`nests more than ${depth} levels deep`);
    this.#count();
    const list: unknown[] | undefined = this.#text[this.#at++] === "[" ? [] : undefined;
    const closer = list ? "]" : "}";
    const container = (list ?? {}) as Container;
    if (this.#accept(closer)) return container;
    do {
      if (list) this.#readIds(list);
      if (list && list.length >= MAX_ITEMS) throw new JsonError(`holds an array of more than ${MAX_ITEMS} items`);
      const key = list ? list.length : yield* this.#key(container);
      container[key] = this.#scalarIsNext() ? this.#scalar(container, key) : yield* this.#compound(depth + 1);
      if (this.#stepIsOver()) yield;
    } while (this.#accept(","));
    this.#expect(closer);
    return container;
  }

  #readIds(list: unknown[]): void {
    ID_RUN.lastIndex = this.#at;
    const run = ID_RUN.exec(this.#text)?.[0];
    if (run === undefined) return;
    list.push(...JSON.parse(`[${run.slice(0, -1)}]`));
    this.#at += run.length;
  }

  *#key(object: Container): Steps<string> {
    const key = yield* this.#string();
    this.#expect(":");
    if (/^\d/.test(key) && !keyOrders.has(object)) keyOrders.set(object, new Set(Object.keys(object)));
    keyOrders.get(object)?.add(key);
    // Of repeated keys, the last counts.
    literals.get(object)?.delete(key);
    if (key === "__proto__") {
      Object.defineProperty(object, key, { enumerable: true, writable: true, configurable: true });
    }
    return key;
  }

  *#string(): Steps<string> {
    this.#expect('"');
    this.#count();
    let value = "";
    while (this.#text[this.#at] !== '"') {
      const start = this.#at;
      const piece = this.#match(STRING_PIECE);
      try {
        value += JSON.parse(`"${piece}"`);
      } catch {
        throw new JsonError(
          `is not valid JSON: a string has a bad escape or a control character after offset ${start}`,
        );
      }
      if (this.#stepIsOver()) yield;
    }
    this.#at++;
    return value;
  }

  #scalar(container: object, key: string | number): unknown {
    const text = this.#match(SCALAR);
    const value = Number(text);
    if (Number.isNaN(value)) return WORDS[text[0]];
    if (Number.isSafeInteger(value) ? /[.eE]/.test(text) : Math.abs(value) > Number.MAX_SAFE_INTEGER) {
      this.#count();
      literals.set(container, (literals.get(container) ?? new Map()).set(String(key), new NumberLiteral(text)));
    }
    return value;
  }

  #scalarIsNext(): boolean {
    const next = this.#peek();
    return next !== '"' && next !== "{" && next !== "[";
  }

  #stepIsOver(): boolean {
    if (this.#at < this.#pauseAt) return false;
    this.#pauseAt = this.#at + CHARACTERS_PER_STEP;
    return true;
  }

  #count(): void {
    if (++this.#values <= this.#limits.values) return;
    throw new JsonError(`holds more than ${this.#limits.values} strings, objects and arrays`);
  }

  #match(pattern: RegExp): string {
    const start = this.#at;
    pattern.lastIndex = start;
    if (!pattern.test(this.#text)) throw this.#unexpected();
    this.#at = pattern.lastIndex;
    return this.#text.slice(start, this.#at);
  }

  /** Skips white space. */
  #peek(): string | undefined {
    let next = this.#text[this.#at];
    while (next === " " || next === "\n" || next === "\r" || next === "\t") next = this.#text[++this.#at];
    return next;
  }

  #accept(character: string): boolean {
    if (this.#peek() !== character) return false;
    this.#at++;
    return true;
  }

  #expect(character: string): void {
    if (!this.#accept(character)) throw this.#unexpected();
  }

  #unexpected(): JsonError {
    const found = this.#at < this.#text.length ? JSON.stringify(this.#text[this.#at]) : "end";
    return new JsonError(`is not valid JSON: unexpected ${found} at offset ${this.#at}`);
  }
}
