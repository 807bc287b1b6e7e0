import { ResultField } from "../program/step-layout.js";

/**
 * What happened to the sequences, as words: cloning one array between threads costs far less than cloning an object
 * for each token. An entry is a sequence's id, a kind, a count of words, and those words.
 */
export const Entry = {
  /** Cached tokens, then the seconds in the queue as an f32. */
  admitted: 0,
  /** A prompt token's result. */
  scored: 1,
  /** A reply token's result. */
  drawn: 2,
  stopped: 3,
  reachedLength: 4,
  failed: 5,
  maskFailed: 6,
} as const;

export type Ending = (typeof Entry)["stopped" | "reachedLength" | "failed" | "maskFailed"];

export const ENTRY_HEADER_WORDS = 3;

export class Journal {
  private words = new Int32Array(1024);
  private length = 0;

  get isEmpty(): boolean {
    return this.length === 0;
  }

  admitted(id: number, cachedTokens: number, queuedSeconds: number): void {
    const at = this.open(id, Entry.admitted, 2);
    this.words[at] = cachedTokens;
    new Float32Array(this.words.buffer)[at + 1] = queuedSeconds;
  }

  /** Keeps only as much of the result as was asked for. */
  result(
    id: number,
    kind: typeof Entry.scored | typeof Entry.drawn,
    results: Int32Array,
    offset: number,
    topCount: number | undefined,
  ): void {
    const count = topCount === undefined ? ResultField.token + 1 : ResultField.top + 2 * topCount;
    const at = this.open(id, kind, count);
    for (let i = 0; i < count; i++) this.words[at + i] = results[offset + i];
  }

  ended(id: number, ending: Ending): void {
    this.open(id, ending, 0);
  }

  /** The entries since the last call. */
  take(): Int32Array {
    const entries = this.words.slice(0, this.length);
    this.length = 0;
    return entries;
  }

  private open(id: number, kind: number, payloadWords: number): number {
    const at = this.length + ENTRY_HEADER_WORDS;
    this.length = at + payloadWords;
    if (this.length > this.words.length) {
      const words = new Int32Array(2 * this.length);
      words.set(this.words);
      this.words = words;
    }
    this.words[at - 3] = id;
    this.words[at - 2] = kind;
    this.words[at - 1] = payloadWords;
    return at;
  }
}
