import { UserError } from "../../errors.js";
import { datasheetPeak, type Peak } from "../cards.js";
import { type DeviceChoice, openDevice } from "../device.js";
import { CARD_COLUMNS, monitorCard } from "../kernels/card-monitor.js";
import { measurePeak } from "../kernels/measure.js";
import {
  type Column,
  microsecondsCell,
  percent,
  pickCases,
  save,
  saveJson,
  startTable,
  teraflopsCell,
} from "../report.js";
import { type GemmCase, listCases } from "./cases.js";
import { type GemmTiming, measureGemm } from "./measure.js";
import { drawGemmPlot } from "./plot.js";

export interface GemmBenchOptions extends DeviceChoice {
  sizes?: number[];
  filter?: RegExp;
  seconds: number;
  peak?: number;
  json?: string;
  svg?: string;
}

export interface GemmFigures extends Omit<GemmCase, "linear">, GemmTiming {
  correct: boolean;
  /** Of the format's peak, when sustained. */
  share: number;
  /** The same, had the peak been stated at the clock that the card kept. */
  shareAtClock?: number;
}

/** Rounding inputs and FP4 weights to FP8 alone errs by a few percent. */
const ERROR_LIMITS = { exact: 0.05, quantized: 0.3 };
const MOST_TOKENS = 32_768;

const COLUMNS: Column<GemmFigures>[] = [
  ["Weight MB", ({ weightBytes }) => (weightBytes / 1e6).toFixed(weightBytes < 1e7 ? 3 : 1)],
  ["Error", ({ error, correct }) => (correct ? error.toFixed(3) : "WRONG")],
  ["Burst TFLOPS", ({ burstTeraflops }) => teraflopsCell(burstTeraflops)],
  ["Sustained", ({ teraflops }) => teraflopsCell(teraflops)],
  ["Time µs", ({ microseconds }) => microsecondsCell(microseconds)],
  ["GB/s", ({ gigabytesPerSecond }) => gigabytesPerSecond.toFixed(0)],
  ["Of peak", ({ share }) => percent(share)],
];
const AT_CLOCK: Column<GemmFigures> = ["At clock", ({ shareAtClock: share }) => (share ? percent(share) : "")];

function figuresOf({ linear, ...gemm }: GemmCase, timing: GemmTiming, peak: Peak): GemmFigures {
  const share = timing.teraflops / timing.gain / peak.teraflops;
  return {
    ...gemm,
    ...timing,
    correct: timing.error <= ERROR_LIMITS[linear.quantize ? "quantized" : "exact"],
    share,
    shareAtClock: peak.megahertz && timing.megahertz && (share * peak.megahertz) / timing.megahertz,
  };
}

export async function runGemmBench(options: GemmBenchOptions): Promise<void> {
  const { kind, device } = await openDevice(options, MOST_TOKENS);
  const traits = device.traits();
  const gemms = pickCases(listCases(kind, traits, options.sizes), options.filter);
  const peak: Peak = options.peak
    ? { teraflops: options.peak, source: "as given" }
    : (datasheetPeak(traits.name) ?? measurePeak(device, options.seconds / 10));

  const cases: GemmFigures[] = [];
  const saveAll = async (): Promise<void> => {
    if (options.json) await saveJson(options.json, { device: traits.name, kernels: traits.kernels, peak, cases });
    if (options.svg) await save(options.svg, drawGemmPlot(cases, `Matrix products on ${traits.name}`));
  };
  await saveAll();

  const gains = traits.fp8Activations
    ? " FP8 doubles it, also for FP4 weights, and 2:4 sparsity doubles it again."
    : "";
  console.log(`${traits.name}, ${traits.kernels} kernels.`);
  console.log(`Peak: ${peak.teraflops.toPrecision(3)} TFLOPS at 16 bits, ${peak.source}.${gains}\n`);
  const names = gemms.map(({ name }) => name);
  const printRow = startTable<GemmFigures>(names, kind === "cuda" ? [...COLUMNS, AT_CLOCK, ...CARD_COLUMNS] : COLUMNS);
  const monitor = kind === "cuda" ? monitorCard() : undefined;
  try {
    for (const gemm of gemms) {
      const timing = await measureGemm(device, gemm, options.seconds, monitor).catch((error: Error) => {
        throw new UserError(`Cannot run ${gemm.name}: ${error.message}`);
      });
      const figures = figuresOf(gemm, timing, peak);
      printRow(figures);
      cases.push(figures);
      await saveAll();
    }
  } finally {
    monitor?.stop();
    device.close();
  }
  const wrong = cases.filter(({ correct }) => !correct).map(({ name }) => name);
  if (wrong.length > 0) throw new UserError(`Wrong results from ${wrong.join(", ")}`);
}
