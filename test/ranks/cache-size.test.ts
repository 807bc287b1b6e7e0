import { expect, test } from "vitest";
import { blocksOnCards, blocksOnHost, fitContext } from "../../src/ranks/cache-size.js";

/** A rank on an 80 GB card, from the gigabytes in use before and after loading and a block's megabytes. */
const rank = (before: number, after: number, block = 1) => ({
  blockBytes: block * 1e6,
  memoryBefore: { totalBytes: 80e9, freeBytes: 80e9 - before * 1e9 },
  memoryAfter: { totalBytes: 80e9, freeBytes: 80e9 - after * 1e9 },
});

test("a card's cache is its share, less the model and the room for graphs", () => {
  expect(blocksOnCards([rank(0.5, 10)], [0], 0.9)).toBe(72_000 - 10_000 - 400);
});

test("another program's memory does not count against the share, but is never taken", () => {
  expect(blocksOnCards([rank(31, 40)], [0], 0.5)).toBe(40_000 - 9000 - 1074 - 400);
  expect(blocksOnCards([rank(31, 40)], [0], 0.9)).toBe(40_000 - 400);
});

test("the tightest card decides, and ranks on one card divide it", () => {
  expect(blocksOnCards([rank(0.5, 10), rank(0.5, 12, 2)], [0, 1], 0.9)).toBe((72_000 - 12_000 - 400) / 2);
  expect(blocksOnCards([rank(0.5, 18), rank(2, 20, 3)], [0, 0], 0.9)).toBe((72_000 - 20_000 - 800) / 4);
});

test("a rank with no KV heads sets no limit", () => {
  expect(blocksOnCards([rank(0.5, 10), rank(0.5, 10, 0)], [0, 1], 0.9)).toBe(72_000 - 10_000 - 400);
});

test("the host gives a quarter of what is available, and no more than can be used", () => {
  expect(blocksOnHost([rank(0, 0), rank(0, 0)], 8e9, 5000)).toBe(1000);
  expect(blocksOnHost([rank(0, 0)], 8e9, 300)).toBe(300);
});

test("the context shrinks to the cache unless it was asked for", () => {
  const request = { blocks: 100, blockSize: 16, context: 4096, explicit: false, remedy: "Add memory" };
  expect(fitContext(request)).toEqual({ blockCount: 100, maxModelLength: 1600 });
  expect(fitContext({ ...request, context: 1600, explicit: true }).maxModelLength).toBe(1600);
  expect(() => fitContext({ ...request, explicit: true })).toThrow("Add memory, or pass --max-model-len 1600 or less");
  expect(() => fitContext({ ...request, blocks: -3 })).toThrow(/No memory is left.*Add memory/);
});
