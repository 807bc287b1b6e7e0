import { setImmediate } from "node:timers/promises";
import { expect, test } from "vitest";
import { inLanes } from "../src/lanes.js";

test("a failure starts no more work, and is thrown only once the other lanes have ended", async () => {
  const [started, ended]: number[][] = [[], []];
  const running = inLanes([0, 1, 2, 3, 4], 3, async (item) => {
    started.push(item);
    if (item === 2) throw new Error("third");
    await setImmediate();
    ended.push(item);
  });
  await expect(running).rejects.toThrow("third");
  expect([started, ended]).toEqual([
    [0, 1, 2],
    [0, 1],
  ]);
});
