import { expect, test } from "vitest";
import { Meter } from "../../../src/http/page/browser/meter.js";

test("the rate leaves out the first arrival, and readings that bring no token", () => {
  const meter = new Meter();
  meter.record({ milliseconds: 5, tokens: 0 });
  expect(meter.figures()).toEqual([]);
  meter.record({ milliseconds: 250, tokens: 3 });
  expect(meter.figures()).toEqual(["250 ms to first token", "3 tokens"]);
  meter.record({ milliseconds: 2250, tokens: 28 });
  meter.record({ milliseconds: 9000, tokens: 28 });
  expect(meter.figures()).toEqual(["12.5 tok/s", "250 ms to first token", "28 tokens"]);
});
