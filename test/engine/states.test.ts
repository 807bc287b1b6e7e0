import { describe, expect, test } from "vitest";
import { splitMemory } from "../../src/engine/memory-split.js";
import { createRig, promptOf, type RigOptions, requestOf, runAll } from "./rig.js";

const hybridRig = (settings?: RigOptions) =>
  createRig({ blockSize: 16, stateCount: 40, maxModelLength: 600, limits: { tokens: 512 }, ...settings });
const OTHER_TURN = [10, 10, 10, 9, 9, 9];

describe("snapshots", () => {
  test.each([
    ["in plain decoding", {}],
    ["with drafts", { drafts: { most: 7 } }],
    ["in blocks of 64", { blockSize: 64 }],
  ])("%s, a second turn recomputes at most 64 of the tokens that it shares", (_, settings) => {
    for (const length of [40, 130, 207]) {
      const rig = hybridRig(settings);
      const [first] = runAll(rig, requestOf(promptOf(length), { maxTokens: 150 }));
      const conversation = [...promptOf(length), ...first.outcome.tokens];
      for (const common of [length + 150, length + 149, length + 70, length, length - 1]) {
        const [second] = runAll(rig, requestOf([...conversation.slice(0, common), ...OTHER_TURN], { maxTokens: 1 }));
        if (!("blockSize" in settings) || common >= length) {
          expect(common - (second.cachedTokens as number), `${length} ${common}`).toBeLessThanOrEqual(64);
        }
      }
    }
  });

  test("a shared system prompt is reused once it has been seen twice, even by requests that come together", () => {
    const ask = (variant: number) => requestOf([...promptOf(200), ...promptOf(150, variant)], { maxTokens: 2 });
    const rig = hybridRig();
    expect([1, 2, 3].map((variant) => runAll(rig, ask(variant))[0].cachedTokens)).toEqual([0, 0, 192]);
    const together = runAll(hybridRig(), ...[1, 2, 3, 4].map(ask));
    expect(together.map((run) => run.cachedTokens)).toEqual([0, 0, 192, 192]);
  });

  test("a prompt is cut once, and not at all when it is short or nothing is cached", () => {
    const chunksOf = (length: number, prefixCaching: boolean) => {
      const rig = hybridRig({ prefixCaching });
      runAll(rig, requestOf(promptOf(length), { maxTokens: 1 }));
      return rig.device.steps.join(" ");
    };
    expect([chunksOf(300, true), chunksOf(64, true), chunksOf(300, false)]).toEqual(["0,240 240,60", "0,64", "0,300"]);
  });

  test("a long reply's earlier snapshots give way before another conversation's last", () => {
    const rig = hybridRig({ stateCount: 6 });
    runAll(rig, requestOf(promptOf(100), { maxTokens: 1 }));
    runAll(rig, requestOf(promptOf(10, 1), { maxTokens: 500 }));
    expect(runAll(rig, requestOf(promptOf(100), { maxTokens: 1 }))[0].cachedTokens).toBe(64);
  });
});

test("drafts do not push the snapshots out", () => {
  const rig = hybridRig({ drafts: { most: 7 } });
  runAll(rig, requestOf(promptOf(100), { maxTokens: 1 }));
  runAll(rig, ...[1, 2, 3, 4, 5].map((variant) => requestOf(promptOf(10, variant), { maxTokens: 100 })));
  expect(rig.draftTotals().accepted).toBeGreaterThan(50);
  expect(runAll(rig, requestOf(promptOf(100), { maxTokens: 1 }))[0].cachedTokens).toBe(64);
});

test("sequences wait for a slot rather than preempt", () => {
  const rig = hybridRig({ stateCount: 3 });
  runAll(rig, ...[0, 1, 2, 3].map((variant) => requestOf(promptOf(70, variant), { maxTokens: 70 })));
  expect([Math.max(...rig.reports.map((report) => report.running)), rig.total("preemptions")]).toEqual([2, 0]);
});

describe("the memory split", () => {
  const split = (states: number, neededBlocks = 0) =>
    splitMemory({ fit: { blocks: 1000, states }, neededBlocks, sequences: 17 });

  test("gives states what the sequences can use, up to half", () => {
    expect(split(Infinity)).toEqual({ blocks: 1000, states: 0 });
    expect(split(400)).toEqual({ blocks: 750, states: 100 });
    expect(split(40)).toEqual({ blocks: 500, states: 20 });
  });

  test("makes way for a context that was asked for, down to the fewest states that work", () => {
    expect(split(40, 750)).toEqual({ blocks: 750, states: 10 });
    expect(split(40, 2000)).toEqual({ blocks: 925, states: 3 });
    expect(() => split(2)).toThrow("No memory is left for recurrent state");
  });
});

test("the bytes read count each sequence's state", () => {
  const rig = createRig({ stateCount: 8 });
  runAll(rig, ...[0, 1].map((variant) => requestOf(promptOf(4, variant), { maxTokens: 1 })));
  expect(rig.total("bytesRead")).toBe(1000 + 2 * (10 + 100));
});
