import { expect, test } from "vitest";
import { createRig, promptOf, type RigOptions, requestOf, runAll } from "./rig.js";

/** The mean draft length over the second half of a long run, in which each row adds `rowCost` to a step. */
function settledLength(drafts: RigOptions["drafts"], rightShare: number, rowCost: number, streams = 1) {
  const rig = createRig({ drafts: { most: 7, adaptive: true, ...drafts }, limits: { tokens: 256 }, blockCount: 4000 });
  let noise = 1;
  rig.device.guessesRight = () => {
    noise = (noise * 48_271) % (2 ** 31 - 1);
    return noise < rightShare * 2 ** 31;
  };
  rig.device.milliseconds = (rows) => 1 + rowCost * rows;
  runAll(rig, ...Array.from({ length: streams }, (_, variant) => requestOf(promptOf(3, variant), { maxTokens: 300 })));
  const chunks = rig.device.steps.slice(rig.device.steps.length / 2).flat();
  return chunks.reduce((sum, [, rows]) => sum + rows - 1, 0) / chunks.length;
}

test("the next step starts before the last one's verdicts are seen, and nothing is computed past the limit", () => {
  const rig = createRig({ drafts: { most: 3 } });
  rig.device.guessesRight = (position) => position !== 6;
  runAll(rig, requestOf(promptOf(4), { maxTokens: 13 }));
  // The third step's position is an upper bound: the device starts it at 6.
  expect(rig.device.steps.join(" ")).toBe("0,4 4,4 8,4 10,4 14,2");
  expect(rig.draftTotals()).toEqual({ accepted: 8, rejected: 2 });
});

test("a stop token among accepted drafts ends the reply there, and its ban holds until minTokens", () => {
  const rig = createRig({ drafts: { most: 7 } });
  rig.device.guessesRight = () => true;
  const sampling = { logitBias: new Map([[3, 100]]) };
  const [run] = runAll(rig, requestOf([1], { maxTokens: 40, minTokens: 12, stopTokens: [3], sampling, logprobs: 1 }));
  expect([run.outcome.tokens.length, rig.draftTotals().accepted > 6]).toEqual([13, true]);
});

test("drafts take no stream's row", () => {
  const rig = createRig({ drafts: { most: 7 }, limits: { tokens: 6 } });
  runAll(rig, ...[0, 1, 2].map((variant) => requestOf(promptOf(2, variant), { maxTokens: 30 })));
  expect(rig.device.steps[1].map(([, rows]) => rows)).toEqual([4, 1, 1]);
});

test("a lookup drafts only from a match that is long enough", () => {
  const rig = createRig({ drafts: { leastMatch: 3 } });
  rig.device.match = () => 2;
  runAll(rig, requestOf(promptOf(4), { maxTokens: 20 }));
  expect(rig.draftTotals()).toEqual({ accepted: 0, rejected: 0 });
});

test("one stream's long match does not lengthen a step of many", () => {
  const acceptedAmong = (streams: number) => {
    const rig = createRig({ drafts: { adaptive: true, leastMatch: 2 }, limits: { sequences: 64, tokens: 256 } });
    rig.device.match = (slot) => (slot === 0 ? 32 : 0);
    runAll(rig, ...Array.from({ length: streams }, (_, index) => requestOf([index % 10], { maxTokens: 9 })));
    return rig.draftTotals().accepted;
  };
  expect([acceptedAmong(2) > 0, acceptedAmong(64)]).toEqual([true, 0]);
});

test("a model that has given up drafting tries again for a new sequence", () => {
  const rig = createRig({ drafts: { adaptive: true } });
  rig.device.guessesRight = () => false;
  rig.device.milliseconds = (rows) => rows;
  for (const variant of [0, 1]) runAll(rig, requestOf(promptOf(3, variant), { maxTokens: 40 }));
  expect(rig.device.steps.slice(38, 44).map(([[, rows]]) => rows)).toEqual([1, 1, 3, 5, 1, 1]);
});

test.each([{}, { leastMatch: 2 }])("the length follows acceptance, cost and load, down to none (%o)", (drafts) => {
  expect(settledLength(drafts, 1, 0.02)).toBeGreaterThan(6);
  const middling = settledLength(drafts, 0.6, 0.1);
  expect(middling).toBeGreaterThan(1);
  expect(middling).toBeLessThan(4);
  expect(settledLength(drafts, 0, 0.1)).toBeLessThan(0.1);
  expect(settledLength(drafts, 0.6, 1, 8)).toBeLessThan(0.1);
});
