import { expect, test } from "vitest";
import { type PlacementOptions, placeRanks } from "../../src/ranks/placement.js";

const T4 = { name: "T4", capability: 75, memoryBytes: 16e9 };
const L40 = { name: "L40", capability: 89, memoryBytes: 48e9 };
const H100 = { name: "H100", capability: 90, memoryBytes: 85e9 };

const place = (cards: (typeof T4)[], options: Partial<PlacementOptions> = {}) =>
  placeRanks({ device: "auto", ranks: 1, dtype: "bf16", ...options }, async () => ({
    cards,
    reason: cards.length === 0 ? "no driver" : undefined,
  }));

test("auto takes the first cards that are recent enough, and the smallest sets the defaults", async () => {
  expect(await place([T4, H100, L40])).toMatchObject({
    kind: "cuda",
    cards: [1],
    defaults: { sequences: 1024, tokens: 8192 },
  });
  expect(await place([T4, H100, L40], { ranks: 2 })).toMatchObject({
    cards: [1, 2],
    defaults: { sequences: 256, tokens: 2048 },
  });
});

test("a card may be named twice", async () => {
  expect(await place([H100], { ranks: 2, deviceIds: [0, 0] })).toMatchObject({ kind: "cuda", cards: [0, 0] });
});

test.each([
  [[], {}, /no driver/],
  [[T4], {}, /Ampere.*T4/],
  [[H100], { dtype: "f32" }, /float32/],
  [[H100], { device: "cpu" }, /--device cpu/],
] as const)("the CPU is used, with a reason: %j %j", async (cards, options, reason) => {
  expect(await place([...cards], options)).toMatchObject({ kind: "cpu", reason: expect.stringMatching(reason) });
});

test.each<[(typeof T4)[], Partial<PlacementOptions>, RegExp]>([
  [[], { device: "cuda" }, /no driver.*--device cpu/],
  [[], { deviceIds: [0] }, /--device-ids was given/],
  [[H100], { device: "cuda", dtype: "f32" }, /float32 runs only on the CPU/],
  [[H100], { device: "cpu", deviceIds: [0] }, /--device-ids names CUDA cards/],
  [[H100, T4], { ranks: 2 }, /need 2 cards.*0 \(H100\)\. Lower --tensor-parallel-size/],
  [[H100], { deviceIds: [1] }, /card 1\. Choose among 0 \(H100\)/],
])("an impossible demand is refused: %j %j", async (cards, options, message) => {
  await expect(place(cards, options)).rejects.toThrow(message);
});
