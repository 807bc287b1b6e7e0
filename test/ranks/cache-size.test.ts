import { expect, test } from "vitest";
import { findRoom, type RankMemory, roomOnCards, sizeCaches } from "../../src/ranks/cache-size.js";
import { requireFit } from "../../src/ranks/fit.js";

/** A rank on an 80 GB card, from the gigabytes in use before and after loading and a block's megabytes. */
const rank = (before: number, after: number, block = 1, rest = {}) =>
  ({
    blockBytes: block * 1e6,
    stateBytes: 0,
    positionBytes: 0,
    memoryBefore: { totalBytes: 80e9, freeBytes: 80e9 - before * 1e9 },
    memoryAfter: { totalBytes: 80e9, freeBytes: 80e9 - after * 1e9 },
    ...rest,
  }) as RankMemory;

const limits = { tokens: 8, sequences: 2, outputs: 8, words: 64 };
const plan = { maxModelLength: 4096, blockSize: 16, limits };

function blocksOnCards(ranks: RankMemory[], cards: number[], utilization: number, context = plan) {
  return sizeCaches({}, "cuda", context, roomOnCards(ranks, cards, utilization, context)).blockCount;
}

test("a card's cache is its share, less the model and the room for graphs", () => {
  expect(blocksOnCards([rank(0.5, 10)], [0], 0.9)).toBe(72_000 - 10_000 - 400);
});

test("another program's memory does not count against the share, but is never taken", () => {
  expect(blocksOnCards([rank(31, 40)], [0], 0.5)).toBe(40_000 - 9000 - 1074 - 400);
  expect(blocksOnCards([rank(31, 40)], [0], 0.9)).toBe(40_000 - 400);
});

test("a model that would fit but for other programs says so", () => {
  const card = { name: "H100", totalBytes: 80e9, freeBytes: 10e9, utilization: 0.9 };
  requireFit(10e9, card);
  expect(() => requireFit(11e9, card)).toThrow(/needs 11.00 GB on H100, which has only 10.00 GB free.*--device-ids/);
});

test("the tightest card decides, and ranks on one card divide it", () => {
  expect(blocksOnCards([rank(0.5, 10), rank(0.5, 12, 2)], [0, 1], 0.9)).toBe((72_000 - 12_000 - 400) / 2);
  expect(blocksOnCards([rank(0.5, 18), rank(2, 20, 3)], [0, 0], 0.9)).toBe((72_000 - 20_000 - 800) / 4);
});

test("a rank with no KV heads sets no limit, also when its room comes from another node", () => {
  const rooms = roomOnCards([rank(0.5, 10), rank(0.5, 10, 0)], [0, 1], 0.9, plan);
  expect(sizeCaches({}, "cuda", plan, JSON.parse(JSON.stringify(rooms))).blockCount).toBe(72_000 - 10_000 - 400);
});

test("the token history is paid for only as far as the context that fits", () => {
  const ranks = [rank(0.5, 70.6, 1, { positionBytes: 62_500 })];
  expect(blocksOnCards(ranks, [0], 0.9)).toBe(1000 - 256);
  expect(blocksOnCards(ranks, [0], 0.9, { ...plan, maxModelLength: 1e6 })).toBe(500);
});

test("stages that hold only keys or only recurrent state each bound their own pool", () => {
  const rooms = roomOnCards([rank(0.5, 70.6), rank(0.5, 70.6, 0, { stateBytes: 1e7 })], [0, 1], 0.9, plan);
  expect(rooms).toEqual([{ blocks: 1000 }, { states: 100 }]);
});

test("the host gives a quarter of what is available, and no more than can be used", () => {
  const rooms = findRoom({ gpuMemoryUtilization: 1 }, { kind: "cpu", cards: [] }, plan, [rank(0, 0), rank(0, 0)], 8e9);
  expect(rooms).toEqual([{ blocks: 1000 }]);
  expect(sizeCaches({}, "cpu", plan, rooms).blockCount).toBe(2 * 256);
});

test("the context shrinks to the cache unless it was asked for", () => {
  const size = (blocks: number, maxModelLength?: number) =>
    sizeCaches({ maxModelLength }, "cuda", { ...plan, maxModelLength: maxModelLength ?? 4096 }, [{ blocks }]);
  expect(size(100)).toEqual({ blockCount: 100, stateCount: 0, maxModelLength: 1600 });
  expect(size(100, 1600).maxModelLength).toBe(1600);
  expect(() => size(100, 4096)).toThrow(/Make room.*or pass --max-model-len 1600 or less/);
  expect(() => size(0)).toThrow(/No memory is left.*Make room/);
});
