/**
 * Bounds on the length of JSON strings. In a grammar, each character of a bound is a state, and each state costs a
 * pass over the vocabulary: seconds for maxLength 200. So the grammar takes a string of any length, and also takes a
 * probe there, a virtual token that the model never sees. While a mask holds a probe, the characters are counted here.
 */

import { maskWords } from "../program/step-layout.js";
import { bytesOf, clearBit, endToken, hasBit, type TokenTable, tokenCount } from "./token-table.js";

export interface LengthRange {
  min: number;
  max: number;
}

/** The grammar itself holds a string to a maximum up to this, and to this much of a minimum. */
export const SPELLED_MAX = 8;
export const SPELLED_MIN = 4;

const [QUOTE, BACKSLASH, LETTER_U] = Buffer.from('"\\u');
/** Other escape states are the hex digits still to come. */
const AFTER_BACKSLASH = -1;

/** The characters since the last quote that was not escaped. Each counts at its first byte. */
class Cursor {
  length = 0;

  constructor(public escapeState = 0) {}

  /** Returns false, and changes nothing, at a quote that opens or closes a string. */
  take(byte: number): boolean {
    if (this.escapeState === AFTER_BACKSLASH) this.escapeState = byte === LETTER_U ? 4 : 0;
    else if (byte === QUOTE) return false;
    else if (this.escapeState > 0) this.escapeState--;
    else if ((byte & 0xc0) !== 0x80) {
      this.length++;
      if (byte === BACKSLASH) this.escapeState = AFTER_BACKSLASH;
    }
    return true;
  }
}

/** What each token does to a string, from one escape state. */
interface Growth {
  added: Int32Array;
  /** The tokens that close the string. */
  closers: number[];

  most: number;
}

/** Facts about one vocabulary, worked out on first use. */
export class TokenLengths {
  readonly #growths = new Map<number, Growth>();
  readonly #fitting = new Map<string, Int32Array>();
  #leapers: number[] | undefined;

  constructor(readonly table: TokenTable) {}

  /** The tokens that could open a string and break a counted bound before any mask has shown its probe. */
  get leapers(): number[] {
    this.#leapers ??= [...Array(tokenCount(this.table)).keys()].filter((token) => {
      const bytes = bytesOf(this.table, token);
      if (!bytes.includes(QUOTE)) return false;
      const inside = bytes.subarray(bytes.indexOf(QUOTE) + 1);
      const mayStopMidway = inside.some((byte) => byte === BACKSLASH || byte >= 0x80);
      return mayStopMidway || inside.length > SPELLED_MAX || inside.lastIndexOf(QUOTE) >= SPELLED_MIN;
    });
    return this.#leapers;
  }

  /** Does ahead of time what the first masks would otherwise wait for. */
  prepare(): void {
    void this.leapers;
    this.growth(0);
  }

  growth(escapeState: number): Growth {
    let growth = this.#growths.get(escapeState);
    if (growth) return growth;
    const { bytes, offsets } = this.table;
    growth = { added: new Int32Array(tokenCount(this.table)), closers: [], most: 0 };
    for (let token = 0; token < growth.added.length; token++) {
      const cursor = new Cursor(escapeState);
      let at = offsets[token];
      while (at < offsets[token + 1] && cursor.take(bytes[at])) at++;
      if (at < offsets[token + 1]) growth.closers.push(token);
      growth.added[token] = cursor.length;
      growth.most = Math.max(growth.most, cursor.length);
    }
    this.#growths.set(escapeState, growth);
    return growth;
  }

  /** A mask of the tokens that add at most `room` characters. */
  fitting(escapeState: number, room: number): Int32Array {
    let mask = this.#fitting.get(`${escapeState} ${room}`);
    if (mask) return mask;
    const { added } = this.growth(escapeState);
    mask = new Int32Array(maskWords(added.length)).fill(-1);
    for (let token = 0; token < added.length; token++) if (added[token] > room) clearBit(mask, token);
    this.#fitting.set(`${escapeState} ${room}`, mask);
    return mask;
  }
}

/** Follows one reply. */
export class StringCounter {
  readonly #cursor = new Cursor();
  /** Of the string that is open, if it is counted. */
  #range: LengthRange | undefined;

  constructor(
    private readonly lengths: TokenLengths,
    private readonly ranges: readonly LengthRange[],
  ) {}

  take(token: number): void {
    for (const byte of bytesOf(this.lengths.table, token)) {
      if (this.#cursor.take(byte)) continue;
      this.#cursor.length = this.#cursor.escapeState = 0;
      this.#range = undefined;
    }
  }

  /**
   * Clears the tokens that would break the open string's bounds. Where the options of a union overlap, it keeps to all
   * their bounds. If those contradict each other, it returns a probe, which the grammar must take to pick one option.
   */
  restrict(mask: Int32Array): number | undefined {
    const { lengths } = this;
    const firstProbe = endToken(lengths.table) + 1;
    const shown = this.ranges.filter((_, probe) => hasBit(mask, firstProbe + probe));
    if (shown.length > 0) {
      this.#range = { min: Math.max(...shown.map(({ min }) => min)), max: Math.min(...shown.map(({ max }) => max)) };
      if (this.#range.min > this.#range.max) return firstProbe + this.ranges.indexOf(shown[0]);
    }
    for (const token of lengths.leapers) clearBit(mask, token);
    if (!this.#range) return undefined;

    const { length, escapeState } = this.#cursor;
    const { min, max } = this.#range;
    const { added, closers, most } = lengths.growth(escapeState);
    if (length < min) for (const token of closers) if (length + added[token] < min) clearBit(mask, token);
    if (length + most > max) {
      const fitting = lengths.fitting(escapeState, max - length);
      for (let word = 0; word < fitting.length; word++) mask[word] &= fitting[word];
    }
    return undefined;
  }
}
