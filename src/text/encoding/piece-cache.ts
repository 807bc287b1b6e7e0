/**
 * A chat sends all its earlier turns again, and encoding them would take far longer than their cached prefill. No
 * token spans the start of a control token, so a prompt is cut there, and the ids of its pieces are kept.
 */

import { hash } from "node:crypto";
import { paced, type Steps } from "../pacing.js";

/** In characters. Shorter turns are joined, since a piece costs as much as some hundred to look up. */
const SHORTEST_PIECE = 1024;
/** A longer piece would hold up the streams while it is hashed. */
const LONGEST_PIECE = 2 ** 19;
const MOST_TOKENS = 2 ** 23;
/** What an entry takes besides its ids. */
const ENTRY_TOKENS = 64;

interface Piece {
  text: string;
  /** Absent if it is not worth keeping. */
  key?: string;
  ids?: Int32Array;
}

export class PieceCache {
  /** Least recently used first. */
  readonly #entries = new Map<string, Int32Array>();
  #tokens = 0;

  /** `cuts` is global, and matches only where the text on each side encodes as it does in the whole. */
  constructor(
    private readonly cuts: RegExp,
    private readonly encodeAll: (texts: string[]) => Promise<Int32Array[]>,
  ) {}

  /** Only texts with equal salts share pieces, as the time that a prompt takes shows whether they were known. */
  async encode(text: string, salt = ""): Promise<Int32Array> {
    const pieces = await paced(this.#cut(text, salt));
    const missing = pieces.filter(({ ids }) => !ids);
    for (const [index, ids] of (await this.encodeAll(missing.map((piece) => piece.text))).entries()) {
      missing[index].ids = ids;
    }
    const parts = pieces.map(({ key, ids }) => this.#keep(key, ids as Int32Array));
    const whole = new Int32Array(parts.reduce((sum, ids) => sum + ids.length, 0));
    let offset = 0;
    for (const ids of parts) {
      whole.set(ids, offset);
      offset += ids.length;
    }
    return whole;
  }

  /** The last piece is the one that the next turn will change. */
  *#cut(whole: string, salt: string): Steps<Piece[]> {
    const pieces: Piece[] = [];
    for (let start = 0; ; ) {
      this.cuts.lastIndex = start + SHORTEST_PIECE;
      const end = this.cuts.exec(whole)?.index;
      const text = whole.slice(start, end);
      if (end === undefined) return [...pieces, { text }];
      const key = text.length <= LONGEST_PIECE ? hash("sha256", JSON.stringify(salt) + text, "base64") : undefined;
      pieces.push({ text, key, ids: key === undefined ? undefined : this.#entries.get(key) });
      start = end;
      yield;
    }
  }

  #keep(key: string | undefined, ids: Int32Array): Int32Array {
    if (key === undefined) return ids;
    if (!this.#entries.delete(key)) this.#tokens += ids.length + ENTRY_TOKENS;
    this.#entries.set(key, ids);
    for (const [oldest, { length }] of this.#entries) {
      if (this.#tokens <= MOST_TOKENS) break;
      this.#entries.delete(oldest);
      this.#tokens -= length + ENTRY_TOKENS;
    }
    return ids;
  }
}
