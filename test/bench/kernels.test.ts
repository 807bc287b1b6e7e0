import { execFile } from "node:child_process";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, test } from "vitest";
import { shareOfCeiling } from "../../src/bench/kernels/measure.js";
import { scratchFolders } from "../support/scratch-folders.js";

const scratchFolder = scratchFolders();
const bench = (...args: string[]) =>
  promisify(execFile)(process.execPath, ["dist/cli/main.js", "bench", "kernels", "--device", "cpu", ...args]);

test("prints and saves the cases that the filter picks", async () => {
  const path = join(scratchFolder(), "kernels.json");
  const names = [
    "linear 576x576 block rows=4",
    "attention decode 9/3x64 f8 streams=16 context=192 rows=1",
    "sample top-p outputs=1",
  ];
  const { stdout } = await bench("--filter", `^(${names.join("|")})$`, "--milliseconds", "1", "--json", path);
  const { cases } = JSON.parse(await readFile(path, "utf8"));
  expect(cases.map(({ name }: { name: string }) => name)).toEqual(names);
  for (const name of names) expect(stdout).toMatch(new RegExp(`\\| ${name} .*\\d% \\|`));
  const [{ microseconds, gigabytesPerSecond, teraflops }] = cases;
  expect(gigabytesPerSecond * microseconds * 1e3).toBeCloseTo(576 * 576 + 2 * 4 * 576 * 2);
  expect(teraflops * microseconds * 1e6).toBeCloseTo(2 * 4 * 576 * 576);
});

test.each([
  [["--filter", "convolution"], "No case matches --filter"],
  [["--filter", "("], "Expected a regular expression"],
  [["--kernels", "mmx"], 'no "mmx" kernels'],
])("refuses %j", async (args, message) => {
  const { code, stdout, stderr } = await bench(...args).catch((error) => error);
  expect(code).toBe(1);
  expect(stdout + stderr).toContain(message);
});

test("a case is held to the ceiling that binds it, which is twice as high in FP8", () => {
  const ceilings = { gigabytesPerSecond: 100, teraflops: 10, description: "" };
  const timing = { microseconds: 1, gigabytesPerSecond: 30, teraflops: 8, gain: 1 };
  expect(shareOfCeiling(timing, ceilings)).toBe(0.8);
  expect(shareOfCeiling({ ...timing, gain: 2 }, ceilings)).toBe(0.4);
  expect(shareOfCeiling({ ...timing, teraflops: 1 }, ceilings)).toBe(0.3);
});
