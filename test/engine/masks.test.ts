import { expect, test } from "vitest";
import { reference } from "./fake-device.js";
import { createRig, promptOf, requestOf } from "./rig.js";

test.each([1, 2])("with %i in flight, only the steps that draw under a mask are split", (stepsInFlight) => {
  const rig = createRig({ stepsInFlight, limits: { tokens: 8 } });
  const constrained = rig.start(requestOf(promptOf(20), { maxTokens: 6, constraint: rig.constraint(0) }));
  const plain = rig.start(requestOf(promptOf(3, 1), { maxTokens: 30 }));
  rig.finish();
  expect(rig.device.splitSteps).toBe(6);
  expect(rig.device.rowsComputed).toBe(20 + 5 + 3 + 29);
  for (const run of [constrained, plain]) expect(run.outcome).toEqual(reference(run.request));
  expect(constrained.outcome).not.toEqual(reference({ ...constrained.request, constraint: undefined }));
});

test("a late mask holds up its own sequence alone", () => {
  const rig = createRig();
  const slow = rig.start(requestOf(promptOf(4), { maxTokens: 3, constraint: rig.constraint(200) }));
  const plain = rig.start(requestOf(promptOf(4, 1), { maxTokens: 30 }));
  while (!plain.outcome.finish) rig.turn();
  expect([rig.device.steps.length, rig.device.splitSteps, slow.outcome.tokens]).toEqual([30, 2, []]);
  rig.finish();
  expect(slow.outcome).toEqual(reference(slow.request));
});

test("a mask that is a little late costs its sequence one step", () => {
  const rig = createRig();
  const late = rig.start(requestOf(promptOf(4), { maxTokens: 10, constraint: rig.constraint(2) }));
  rig.start(requestOf(promptOf(4, 1), { maxTokens: 50 }));
  while (!late.outcome.finish) rig.turn();
  expect(rig.device.steps.length).toBeLessThanOrEqual(2 * 10 + 1);
  expect(late.outcome).toEqual(reference(late.request));
});

test.each([true, false])("a failed mask fails its own sequence alone (with another running: %s)", (company) => {
  const rig = createRig();
  const failing = rig.start(requestOf(promptOf(4), { constraint: rig.constraint(Infinity) }));
  const plain = rig.start(requestOf(promptOf(4, 1), { maxTokens: company ? 30 : 1 }));
  for (let turn = 0; turn < 5; turn++) rig.turn();
  rig.followers[0].channel.fail();
  rig.finish();
  expect(failing.events.at(-1)?.finish).toEqual({ reason: "error", message: expect.stringContaining("grammar") });
  expect(plain.outcome).toEqual(reference(plain.request));
});
