import { execFile } from "node:child_process";
import { chmod, readFile, writeFile } from "node:fs/promises";
import { delimiter, join } from "node:path";
import { promisify } from "node:util";
import { expect, onTestFinished, test, vi } from "vitest";
import { datasheetPeak } from "../../src/bench/cards.js";
import { largestError, placeProduct, productData } from "../../src/bench/gemm/product.js";
import { monitorCard } from "../../src/bench/kernels/card-monitor.js";
import { buildStep } from "../../src/program/build-step.js";
import { Target } from "../program/ops/targets.js";
import { scratchFolders } from "../support/scratch-folders.js";

const scratchFolder = scratchFolders();
const bench = (...args: string[]) =>
  promisify(execFile)(process.execPath, ["dist/cli/main.js", "bench", "gemm", "--device", "cpu", ...args]);

test("checks, prints, saves and plots every format", async () => {
  const [json, svg] = ["gemm.json", "gemm.svg"].map((name) => join(scratchFolder(), name));
  const picked = ["--sizes", "512", "--filter", "square|16x128 fp8", "--seconds", "0.001", "--peak", "2"];
  const { stdout } = await bench(...picked, "--json", json, "--svg", svg);
  const { cases } = JSON.parse(await readFile(json, "utf8"));
  const weightBytes = Object.fromEntries(
    cases.map((each: { name: string; weightBytes: number }) => [each.name, each.weightBytes]),
  );
  expect(weightBytes).toEqual({
    "square 512 bf16": 512 * 1024,
    "square 512 fp8": 512 * (512 + 4),
    "square 512 sparse": 512 * (256 + 64 + 4),
    "square 512 fp4": 512 * (256 + 32 + 4),
    "batched 16x128 fp8": 128 * (128 + 4),
  });
  for (const { name, correct, teraflops, microseconds, share, batch, m } of cases) {
    expect(stdout).toMatch(new RegExp(`\\| ${name} .*\\d% \\|`));
    expect(correct).toBe(true);
    expect((teraflops * microseconds * 1e6) / (2 * batch * m ** 3)).toBeCloseTo(1);
    expect(share).toBe(teraflops / 2);
  }
  const plot = await readFile(svg, "utf8");
  expect(plot.match(/<rect [^>]*fill="none"/g)).toHaveLength(cases.length);
  expect(plot).not.toContain("NaN");
});

test.each([
  [["--sizes", "128,100"], "Expected a multiple of 16"],
  [["--seconds", "0"], "Expected a number above zero"],
  [["--filter", "int4"], "No case matches --filter"],
])("refuses %j", async (args, message) => {
  const { code, stderr } = await bench(...args).catch((error) => error);
  expect(code).toBe(1);
  expect(stderr).toContain(message);
});

test("the check sees a few missing outputs in the last row", () => {
  const target = new Target("cpu", { kind: "cpu", threads: 1 });
  onTestFinished(() => target.close());
  target.use((bed) => {
    const spec = { rows: 500, n: 64, k: 128, weights: "fp4" } as const;
    const data = productData(spec);
    const op = placeProduct(bed, spec, data);
    bed.run([op], buildStep([{ rows: spec.rows }]));
    expect(largestError(bed, op, data)).toBeLessThan(0.02);
    bed.device.upload(op.output.buffer, op.output.offset + 2 * (500 * 64 - 16), new Uint8Array(32));
    expect(largestError(bed, op, data)).toBeGreaterThan(1);
  });
});

test("reads power, clock and throttle reasons from nvidia-smi", async () => {
  const folder = scratchFolder();
  await writeFile(join(folder, "nvidia-smi"), "#!/bin/sh\necho '698.51, 1425, 0x0000000000000024'\n");
  await chmod(join(folder, "nvidia-smi"), 0o755);
  vi.stubEnv("PATH", `${folder}${delimiter}${process.env.PATH}`);
  const monitor = monitorCard();
  vi.unstubAllEnvs();
  onTestFinished(monitor.stop);
  await expect
    .poll(monitor.read, { timeout: 60_000 })
    .toEqual({ watts: 698.51, megahertz: 1425, throttledBy: ["power cap", "heat"] });
});

test.each([
  ["NVIDIA H100 80GB HBM3", 989],
  ["NVIDIA H100 PCIe", 756],
  ["NVIDIA H200", 989],
  ["NVIDIA A100-SXM4-80GB", 312],
  ["NVIDIA RTX A1000", undefined],
])("the peak of %s is %s", (name, teraflops) => {
  expect(datasheetPeak(name)?.teraflops).toBe(teraflops);
});
