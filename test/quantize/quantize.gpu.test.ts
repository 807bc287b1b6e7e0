import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { loadAddon } from "../../src/program/addon.js";
import { writeFixture } from "../support/fixtures.js";
import { scratchFolders } from "../support/scratch-folders.js";
import { quantize } from "./support.js";

const newFolder = scratchFolders();

describe.skipIf(loadAddon().probeCuda().cards.length === 0)("octavo quantize on CUDA", () => {
  test.concurrent.each([
    ["qwen3_5", "fp8-channel"],
    ["deepseek_v3", "nvfp4"],
  ])("calibrates and evaluates %s for %s as the CPU does", async (family, format) => {
    const { folder } = await writeFixture(newFolder(), family, "bf16");
    const text = join(newFolder(), "text.txt");
    writeFileSync(text, "It was the best of times, it was the worst of times. ".repeat(6));
    const flags = ["--format", format, "--calibration", text, "--eval", text];
    const [cpu, cuda] = await Promise.all(
      ["cpu", "cuda"].map((device) => quantize(folder, newFolder(), [...flags, "--device", device])),
    );

    const scales = [...cpu.tensors.keys()].filter((name) => /\.(input\w*|k|v)_scale$/.test(name));
    expect(scales.length).toBeGreaterThan(10);
    for (const name of scales) expect(Math.abs(cuda.scalarOf(name) / cpu.scalarOf(name) - 1), name).toBeLessThan(0.1);
    const surprises = (log: string) =>
      [...log.matchAll(/Perplexity \w+: ([\d.]+) \(/g)].map(([, value]) => Math.log(Number(value)));
    expect(cuda.log).toContain("tokens, cuda");
    expect(surprises(cuda.log)).toEqual(surprises(cpu.log).map((value) => expect.closeTo(value, 1)));
  });
});
