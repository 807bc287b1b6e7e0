interface Reading {
  milliseconds: number;
  tokens: number;
}

/** A reply's speed as the browser sees it, network included. Times count from when the request was sent. */
export class Meter {
  #first: Reading | undefined;
  #last: Reading | undefined;

  record(reading: Reading): void {
    if (reading.tokens <= (this.#last?.tokens ?? 0)) return;
    this.#first ??= reading;
    this.#last = reading;
  }

  /** The rate leaves out the tokens that came first, whose time is the prompt's. */
  figures(): string[] {
    const [first, last] = [this.#first, this.#last];
    if (!first || !last) return [];
    const seconds = (last.milliseconds - first.milliseconds) / 1000;
    const rate = (last.tokens - first.tokens) / seconds;
    return [
      ...(seconds > 0 ? [`${rate.toFixed(rate < 100 ? 1 : 0)} tok/s`] : []),
      `${Math.round(first.milliseconds)} ms to first token`,
      last.tokens === 1 ? "1 token" : `${last.tokens} tokens`,
    ];
  }
}
