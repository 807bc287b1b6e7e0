import { expect, test } from "vitest";
import { medianFigures, summarize } from "../../../src/bench/serve/figures.js";

// Gaps of 10, 20, 30 and 40, 100 ms. The second stream's three chunks carry eight tokens.
const STREAMS = [
  { sentAt: 1000, arrivals: [1020, 1030, 1050, 1080], outputTokens: 4 },
  { sentAt: 1010, arrivals: [1060, 1100, 1200], outputTokens: 8 },
];

test("figures follow their definitions", () => {
  expect(summarize(2, STREAMS, 50)).toEqual({
    users: 2,
    firstTokenMedianMs: 35,
    firstTokenP99Ms: expect.closeTo(49.7),
    interTokenMedianMs: 30,
    interTokenP99Ms: expect.closeTo(97.6),
    streamTokensPerSecond: 50,
    totalTokensPerSecond: 60,
    outputTokensPerRequest: 6,
    clientLoad: 0.25,
  });
});

test("one-token replies have no gaps and no rate", () => {
  expect(summarize(1, [{ sentAt: 0, arrivals: [50], outputTokens: 1 }], 0)).toMatchObject({
    firstTokenMedianMs: 50,
    interTokenP99Ms: 0,
    streamTokensPerSecond: 0,
    totalTokensPerSecond: 20,
  });
});

test("repeats give the numeric median", () => {
  const repeats = [1000, 9, 80].map((totalTokensPerSecond) => ({ ...summarize(2, STREAMS, 0), totalTokensPerSecond }));
  expect(medianFigures(repeats)).toMatchObject({ users: 2, totalTokensPerSecond: 80 });
});
