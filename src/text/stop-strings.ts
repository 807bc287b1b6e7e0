/** Watches streamed text for stop strings, holding back any ending that could still become one. */
export class StopStrings {
  /** Set once a stop string has appeared; nothing may be pushed after that. */
  matched: string | undefined;
  readonly #stops: readonly string[];
  readonly #keepMatch: boolean;
  #held = "";

  constructor(stops: readonly string[], keepMatch: boolean) {
    this.#stops = stops;
    this.#keepMatch = keepMatch;
  }

  /** Returns the text that is now safe to send. While not `armed`, a finished stop string passes as plain text. */
  push(text: string, armed: boolean): string {
    if (this.#stops.length === 0) return text;
    const window = this.#held + text;
    let cut = armed ? this.#match(window) : undefined;
    if (cut === undefined) {
      cut = firstPossibleStart(window, this.#stops);
      this.#held = window.slice(cut);
    } else {
      this.#held = "";
    }
    return window.slice(0, cut);
  }

  flush(): string {
    const held = this.#held;
    this.#held = "";
    return held;
  }

  /** The stop string that ends first wins, so that the result does not depend on how the text was cut into tokens. */
  #match(window: string): number | undefined {
    let cut: number | undefined;
    let firstEnd = Number.POSITIVE_INFINITY;
    for (const stop of this.#stops) {
      const start = window.indexOf(stop, this.#held.length - stop.length + 1);
      if (start < 0 || start + stop.length >= firstEnd) continue;
      firstEnd = start + stop.length;
      cut = this.#keepMatch ? firstEnd : start;
      this.matched = stop;
    }
    return cut;
  }
}

/** Where the longest ending of `text` starts that could still become one of `targets`; else the text's length. */
export function firstPossibleStart(text: string, targets: readonly string[]): number {
  let first = text.length;
  for (const target of targets) {
    let start = text.indexOf(target[0], text.length - target.length + 1);
    while (start >= 0 && start < first && !target.startsWith(text.slice(start))) {
      start = text.indexOf(target[0], start + 1);
    }
    if (start >= 0 && start < first) first = start;
  }
  return first;
}
