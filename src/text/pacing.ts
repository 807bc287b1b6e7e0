import { setImmediate } from "node:timers/promises";

/** Work that yields wherever it may be paused. */
export type Steps<Result = void> = Generator<void, Result, void>;

const SLICE_MS = 2;

/** Paused jobs resume one to a turn of the event loop, so that many of them delay a stream no more than one does. */
let lastTurn: Promise<void> = Promise.resolve();

/** Cuts a long job into slices, between which other requests' tokens are sent. */
export class Pacer {
  #deadline = performance.now() + SLICE_MS;

  get due(): boolean {
    return performance.now() > this.#deadline;
  }

  async pause(): Promise<void> {
    lastTurn = lastTurn.then(() => setImmediate());
    await lastTurn;
    this.#deadline = performance.now() + SLICE_MS;
  }
}

/** `onResume` may throw, to abandon work that no one waits for any more. */
export async function paced<Result>(steps: Steps<Result>, onResume?: () => void): Promise<Result> {
  const pacer = new Pacer();
  let step = steps.next();
  for (; !step.done; step = steps.next()) {
    if (!pacer.due) continue;
    await pacer.pause();
    onResume?.();
  }
  return step.value;
}
