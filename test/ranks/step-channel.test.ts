import { expect, test } from "vitest";
import { abortRanks, createControl } from "../../src/ranks/control.js";
import { createStepRing, publishStep, receiveSteps } from "../../src/ranks/step-channel.js";

test("a rank reads every step whole and in order, until the abort", () => {
  const control = createControl(1);
  const ring = createStepRing({ tokens: 1, sequences: 1, outputs: 1, words: 4 }, 1);
  const received = receiveSteps(control, ring, 0);
  const steps = [[4, 1, 1, 1], [2, 2], [3, 3, 3], [1], [4, 5, 5, 5]].map((words) => Int32Array.from(words));
  for (const step of steps) {
    publishStep(control, ring, step);
    expect([...received.next().value]).toEqual([...step]);
  }
  expect([abortRanks(control), abortRanks(control)]).toEqual([true, false]);
  expect(received.next().done).toBe(true);
  // The rank takes no more, and this must not wait for it.
  for (const step of steps) publishStep(control, ring, step);
});
