import { tryJson } from "../../checkpoint/json.js";
import type { Steps } from "../pacing.js";
import { firstPossibleStart } from "../stop-strings.js";

export type Emit = (text: string) => void;

const SPACE = /\s*/y;

/**
 * Reads text that is still arriving. Each method yields until it can decide, and none decides on where the text so far
 * happens to end. So whatever is built on it reads the same however the text was cut.
 */
export class Scanner {
  /** Arrived and not yet read. */
  text = "";
  ended = false;
  /** The text has ended, and not by the model's choice. What was still open then must not be completed for it. */
  cutOff = false;
  /** While this is defined, what is read is added to it. */
  recording: string | undefined;

  /** Empty at the end of the text. */
  *peek(): Steps<string> {
    while (this.text === "" && !this.ended) yield;
    return this.text.charAt(0);
  }

  /** Reads `literal` if it is next. */
  *accept(literal: string): Steps<boolean> {
    while (this.text.length < literal.length && literal.startsWith(this.text) && !this.ended) yield;
    if (!this.text.startsWith(literal)) return false;
    this.#take(literal.length);
    return true;
  }

  /** Reads white space and then `literal`, or else nothing. */
  *acceptAfterSpace(literal: string): Steps<boolean> {
    const { recording } = this;
    const space = yield* this.space();
    if (yield* this.accept(literal)) return true;
    this.text = space + this.text;
    this.recording = recording;
    return false;
  }

  space(): Steps<string> {
    return this.run(SPACE);
  }

  /** `pattern` is sticky, and matches any number of characters of one class. */
  *run(pattern: RegExp): Steps<string> {
    let run = "";
    while (true) {
      pattern.lastIndex = 0;
      pattern.test(this.text);
      run += this.#take(pattern.lastIndex);
      if (this.text !== "" || this.ended) return run;
      yield;
    }
  }

  /** Passes on what comes before the first marker, and reads and returns that marker. None may begin another. */
  *until(markers: readonly string[], emit: Emit): Steps<string | undefined> {
    while (true) {
      let safe = this.ended ? this.text.length : firstPossibleStart(this.text, markers);
      let found: string | undefined;
      for (const marker of markers) {
        const start = this.text.indexOf(marker);
        if (start < 0 || start > safe) continue;
        safe = start;
        found = marker;
      }
      if (safe > 0) emit(this.#take(safe));
      if (found !== undefined) return this.#take(found.length);
      if (this.ended) return undefined;
      yield;
    }
  }

  /** Passes on one JSON value, unchecked. A tag outside a string ends a value whose brackets were left open. */
  *jsonValue(emit: Emit): Steps {
    let depth = 0;
    let inString = false;
    let escaped = false;
    while (true) {
      let end = -1;
      for (let at = 0; at < this.text.length && end < 0; at++) {
        const character = this.text[at];
        if (escaped) escaped = false;
        else if (character === '"') {
          inString = !inString;
          if (!inString && depth === 0) end = at + 1;
        } else if (inString) escaped = character === "\\";
        else if (character === "{" || character === "[") depth++;
        else if (character === "<" || (depth === 0 && /[\s,}\]]/.test(character))) end = at;
        else if ((character === "}" || character === "]") && --depth === 0) end = at + 1;
      }
      const piece = this.#take(end < 0 ? this.text.length : end);
      if (piece !== "") emit(piece);
      if (end >= 0 || this.ended) return;
      yield;
    }
  }

  /** Undefined if what is next is not a whole JSON string. */
  *jsonString(): Steps<string | undefined> {
    if ((yield* this.peek()) !== '"') return undefined;
    let literal = "";
    yield* this.jsonValue((piece) => {
      literal += piece;
    });
    return tryJson(literal) as string | undefined;
  }

  #take(length: number): string {
    const taken = this.text.slice(0, length);
    this.text = this.text.slice(length);
    if (this.recording !== undefined) this.recording += taken;
    return taken;
  }
}
