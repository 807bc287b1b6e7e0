import { Header, type StepLimits } from "../program/step-layout.js";
import { ring, Word, waitForChange } from "./control.js";

/** Divides 2³², so that slots stay in order when the counters wrap. */
const SLOTS = 2;

export function createStepRing(limits: StepLimits): Int32Array {
  return new Int32Array(new SharedArrayBuffer(4 * SLOTS * limits.words));
}

function slotOffset(steps: Int32Array, count: number): number {
  return ((count >>> 0) % SLOTS) * (steps.length / SLOTS);
}

/** On rank 0: hands a step to the other ranks, once all of them have taken the one that it replaces. */
export function publishStep(control: Int32Array, steps: Int32Array, step: Int32Array): void {
  const published = Atomics.load(control, Word.stepsPublished);
  for (let word = Word.stepsTaken; word < control.length; word++) {
    if (!waitForChange(control, word, (published - SLOTS) | 0)) return;
  }
  steps.set(step, slotOffset(steps, published));
  ring(control, Word.stepsPublished);
}

/** On any other rank: each step in turn, valid until the next is asked for. It ends when the ranks are aborted. */
export function* receiveSteps(control: Int32Array, steps: Int32Array, rank: number): Generator<Int32Array> {
  for (let taken = 0; waitForChange(control, Word.stepsPublished, taken); taken = (taken + 1) | 0) {
    const offset = slotOffset(steps, taken);
    yield steps.subarray(offset, offset + steps[offset + Header.words]);
    ring(control, Word.stepsTaken + rank - 1);
  }
}
