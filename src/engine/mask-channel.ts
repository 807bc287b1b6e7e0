/// <reference lib="es2024.sharedmemory" />

/** The shared memory of a MaskChannel. It survives postMessage. */
export interface MaskMemory {
  state: Int32Array;
  /** The reply so far. All of it is kept, so that another thread can take over the answering. */
  tokens: Int32Array;
  /** A bit for each token, set if it may be drawn. */
  mask: Int32Array;
  /** Word 0 wakes the scheduler. */
  doorbell: Int32Array;
}

const State = {
  /** How many tokens have been posted, or CLOSED. */
  posted: 0,
  /** 1 + the number of tokens that the mask follows; 0 before the first mask; or FAILED. */
  answered: 1,
} as const;
const CLOSED = -1;
const FAILED = -1;

function sharedWords(count: number): Int32Array {
  return new Int32Array(new SharedArrayBuffer(4 * count));
}

/** One sequence's exchange of tokens for masks. The two sides take turns, so the mask needs no lock. */
export class MaskChannel {
  constructor(readonly memory: MaskMemory) {}

  static create(maxTokens: number, maskWords: number, doorbell: Int32Array): MaskChannel {
    const state = sharedWords(Object.keys(State).length);
    return new MaskChannel({ state, tokens: sharedWords(maxTokens), mask: sharedWords(maskWords), doorbell });
  }

  get posted(): number {
    return Atomics.load(this.memory.state, State.posted);
  }

  get closed(): boolean {
    return this.posted === CLOSED;
  }

  get failed(): boolean {
    return Atomics.load(this.memory.state, State.answered) === FAILED;
  }

  /** Whether the mask is the one for the draw that follows `count` tokens. */
  hasMask(count: number): boolean {
    return Atomics.load(this.memory.state, State.answered) === count + 1;
  }

  /** Whether the mask for the next draw has come, and allows none of `tokens`, or none at all. */
  rulesOut(tokens?: readonly number[]): boolean {
    const { mask } = this.memory;
    const allowsAny = tokens ? tokens.some((token) => mask[token >> 5] & (1 << token)) : mask.some(Boolean);
    return this.hasMask(this.posted) && !allowsAny;
  }

  post(index: number, token: number): void {
    this.memory.tokens[index] = token;
    Atomics.compareExchange(this.memory.state, State.posted, index, index + 1);
    Atomics.notify(this.memory.state, State.posted);
  }

  /** Blocks until `hasMask(count)`, a failure, or the deadline, which is in `performance.now()`'s terms. */
  waitForMask(count: number, deadline: number): void {
    const { state } = this.memory;
    for (;;) {
      const answered = Atomics.load(state, State.answered);
      if (answered === count + 1 || answered === FAILED) return;
      if (Atomics.wait(state, State.answered, answered, deadline - performance.now()) === "timed-out") return;
    }
  }

  close(): void {
    Atomics.store(this.memory.state, State.posted, CLOSED);
    Atomics.notify(this.memory.state, State.posted);
  }

  /** Resolves once more than `count` tokens are posted, or the channel closes. */
  async waitForToken(count: number): Promise<void> {
    while (this.posted === count) await Atomics.waitAsync(this.memory.state, State.posted, count).value;
  }

  /** Says that the mask now follows `count` tokens. */
  answer(count: number): void {
    this.announce(count + 1);
  }

  fail(): void {
    this.announce(FAILED);
  }

  private announce(answered: number): void {
    const { state, doorbell } = this.memory;
    Atomics.store(state, State.answered, answered);
    Atomics.notify(state, State.answered);
    Atomics.add(doorbell, 0, 1);
    Atomics.notify(doorbell, 0);
  }
}
