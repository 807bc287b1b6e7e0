import fc from "fast-check";
import { expect, test } from "vitest";
import type { Range } from "../../src/checkpoint/range.js";
import { splitHeads, splitMlp, splitVocabulary } from "../../src/layers/partition.js";
import type { RankGroup } from "../../src/layers/shard.js";

const onRanks = <T>(size: number, split: (group: RankGroup) => T) =>
  Array.from({ length: size }, (_, rank) => split({ rank, size }));
const lengths = (ranges: Range[]) => ranges.map(({ start, end }) => end - start);

function expectToTile(ranges: Range[], total: number) {
  expect([...ranges.map((range) => range.start), total]).toEqual([0, ...ranges.map((range) => range.end)]);
  expect(Math.min(...lengths(ranges))).toBeGreaterThan(0);
}

test.each([
  [32, 8, 3, [8, 12, 12], [2, 3, 3]],
  [9, 3, 2, [3, 6], [1, 2]],
  [9, 3, 4, [2, 2, 2, 3], [1, 2, 1, 1]],
  [48, 1, 4, [12, 12, 12, 12], [1, 1, 1, 1]],
  [28, 4, 8, [3, 4, 3, 4, 3, 4, 3, 4], [1, 1, 1, 1, 1, 1, 1, 1]],
])("%i heads with %i KV heads on %i ranks", (heads, kvHeads, size, queries, keys) => {
  const splits = onRanks(size, (group) => splitHeads(heads, kvHeads, group));
  expect(lengths(splits.map((split) => split.queries))).toEqual(queries);
  expect(lengths(splits.map((split) => split.keys))).toEqual(keys);
});

test("on any number of ranks, each head is computed once and reads its own KV head", () => {
  const count = fc.integer({ min: 1, max: 8 });
  const property = fc.property(count, count, fc.nat(), (kvHeads, groupSize, pick) => {
    const heads = kvHeads * groupSize;
    const splits = onRanks(1 + (pick % heads), (group) => splitHeads(heads, kvHeads, group));
    expectToTile(
      splits.map((split) => split.queries),
      heads,
    );
    for (const { queries, keys, groupOffset } of splits) {
      for (let head = queries.start; head < queries.end; head++) {
        const kvHead = keys.start + Math.floor((head - queries.start + groupOffset) / groupSize);
        expect(kvHead).toBe(Math.floor(head / groupSize));
        expect(kvHead).toBeLessThan(keys.end);
      }
    }
  });
  fc.assert(property, { seed: 1 });
});

test.each([
  [14336, 4, [3584, 3584, 3584, 3584]],
  [704, 2, [384, 320]],
  [384, 4, [96, 96, 96, 96]],
  [30, 4, [8, 8, 8, 6]],
])("an MLP of %i on %i ranks", (width, size, widths) => {
  const ranges = onRanks(size, (group) => splitMlp(width, group));
  expectToTile(ranges, width);
  expect(lengths(ranges)).toEqual(widths);
});

test("the vocabulary is padded to equal shards", () => {
  expectToTile(
    onRanks(2, (group) => splitVocabulary(50257, group)),
    2 * 25136,
  );
});

test("more ranks than heads are refused", () => {
  expect(() => splitHeads(4, 2, { rank: 0, size: 5 })).toThrow("4 attention heads cannot be split over 5 ranks");
});
