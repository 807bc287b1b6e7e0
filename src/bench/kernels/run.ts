import { type DeviceChoice, openDevice } from "../device.js";
import { type Column, microsecondsCell, percent, pickCases, saveJson, startTable, teraflopsCell } from "../report.js";
import { CARD_COLUMNS, type CardState, monitorCard } from "./card-monitor.js";
import { deltaBenchmarks } from "./delta-benchmarks.js";
import { denseBenchmarks } from "./dense-benchmarks.js";
import { expertsBenchmarks } from "./experts-benchmarks.js";
import { latentBenchmarks } from "./latent-benchmarks.js";
import { findCeilings, measure, shareOfCeiling, type Timing } from "./measure.js";
import { vectorBenchmarks } from "./vector-benchmarks.js";

export interface KernelBenchOptions extends DeviceChoice {
  filter?: RegExp;
  milliseconds: number;
  json?: string;
}

interface CaseFigures extends Timing, CardState {
  name: string;
  share: number;
}

const MOST_TOKENS = 16_384;

const COLUMNS: Column<CaseFigures>[] = [
  ["Time µs", ({ microseconds }) => microsecondsCell(microseconds)],
  ["GB/s", ({ gigabytesPerSecond }) => gigabytesPerSecond.toFixed(1)],
  ["TFLOPS", ({ teraflops }) => teraflopsCell(teraflops)],
  ["Ceiling", ({ share }) => percent(share)],
];

export async function runKernelBench(options: KernelBenchOptions): Promise<void> {
  const { kind, device } = await openDevice(options, MOST_TOKENS);
  const traits = device.traits();
  const benchmarks = pickCases(
    [
      ...denseBenchmarks(kind, traits),
      ...deltaBenchmarks(kind),
      ...latentBenchmarks(kind),
      ...expertsBenchmarks(kind, traits),
      ...vectorBenchmarks(kind),
    ],
    options.filter,
  );

  const seconds = options.milliseconds / 1000;
  const ceilings = findCeilings(device, seconds);
  const cases: CaseFigures[] = [];
  const save = async (): Promise<void> => {
    if (options.json) await saveJson(options.json, { device: traits.name, kernels: traits.kernels, ceilings, cases });
  };
  await save();

  console.log(`${traits.name}, ${traits.kernels} kernels. Ceilings: ${ceilings.description}.\n`);
  const names = benchmarks.map(({ name }) => name);
  const printRow = startTable<CaseFigures>(names, kind === "cuda" ? [...COLUMNS, ...CARD_COLUMNS] : COLUMNS);

  const monitor = kind === "cuda" ? monitorCard() : undefined;
  try {
    for (const benchmark of benchmarks) {
      const timing = measure(device, benchmark, seconds);
      const figures = {
        name: benchmark.name,
        ...timing,
        share: shareOfCeiling(timing, ceilings),
        ...(await monitor?.read()),
      };
      printRow(figures);
      cases.push(figures);
      await save();
    }
  } finally {
    monitor?.stop();
    device.close();
  }
}
