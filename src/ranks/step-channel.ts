import { Header, type StepLimits } from "../program/step-layout.js";
import { ring, Word, waitForChange } from "./control.js";

/**
 * Has a slot for each part of each step in flight, and a few for a rank that lags, so publishing does not wait. The
 * count divides 2³², so that slots stay in order when the counters wrap.
 */
export function createStepRing(limits: StepLimits, stepsInFlight: number): Int32Array[] {
  const length = 2 ** Math.ceil(Math.log2(2 * stepsInFlight + 2));
  return Array.from({ length }, () => new Int32Array(new SharedArrayBuffer(4 * limits.words)));
}

/** Hands a step to this node's ranks, once all of them have taken the one that it replaces. */
export function publishStep(control: Int32Array, slots: Int32Array[], step: Int32Array): void {
  if (control.length === Word.stepsTaken) return;
  const published = Atomics.load(control, Word.stepsPublished);
  for (let word = Word.stepsTaken; word < control.length; word++) {
    if (!waitForChange(control, word, (published - slots.length) | 0)) return;
  }
  slots[(published >>> 0) % slots.length].set(step);
  ring(control, Word.stepsPublished);
}

/** Each step in turn, valid until the next is asked for. It ends when the ranks are aborted. */
export function* receiveSteps(control: Int32Array, slots: Int32Array[], reader: number): Generator<Int32Array> {
  for (let taken = 0; waitForChange(control, Word.stepsPublished, taken); taken = (taken + 1) | 0) {
    const slot = slots[(taken >>> 0) % slots.length];
    yield slot.subarray(0, slot[Header.words]);
    ring(control, Word.stepsTaken + reader);
  }
}
