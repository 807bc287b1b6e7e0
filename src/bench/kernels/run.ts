import { writeFile } from "node:fs/promises";
import { UserError } from "../../errors.js";
import { type DeviceOptions, loadAddon, type NativeDevice } from "../../program/addon.js";
import { ensureAddonBuilt } from "../../program/installed-addon.js";
import { availableCores } from "../../ranks/host.js";
import { listBenchmarks } from "./benchmarks.js";
import { type CardState, monitorCard } from "./card-monitor.js";
import { expertsBenchmarks } from "./experts-benchmarks.js";
import { latentBenchmarks } from "./latent-benchmarks.js";
import { findCeilings, measure, shareOfCeiling, type Timing } from "./measure.js";

export interface KernelBenchOptions {
  device: "auto" | DeviceOptions["kind"];
  kernels?: string;
  threads?: number;
  filter?: RegExp;
  milliseconds: number;
  json?: string;
}

interface CaseFigures extends Timing, CardState {
  name: string;
  share: number;
}

const LIMITS = { tokens: 16_384, sequences: 256, outputs: 256, words: 1 << 16 };

const COLUMNS: [title: string, cell: (figures: CaseFigures) => string | undefined][] = [
  ["Time µs", ({ microseconds }) => microseconds.toFixed(microseconds < 100 ? 2 : 0)],
  ["GB/s", ({ gigabytesPerSecond }) => gigabytesPerSecond.toFixed(1)],
  ["TFLOPS", ({ teraflops }) => teraflops.toFixed(teraflops < 10 ? 3 : 0)],
  ["Ceiling", ({ share }) => `${(100 * share).toFixed(0)}%`],
  ["Watts", ({ watts }) => watts?.toFixed(0)],
  ["MHz", ({ megahertz }) => megahertz?.toFixed(0)],
];
const COLUMN_WIDTH = 7;

function openDevice(options: KernelBenchOptions): { kind: DeviceOptions["kind"]; device: NativeDevice } {
  const addon = loadAddon();
  const { kernels, threads = availableCores() } = options;
  const kind = options.device === "auto" ? (addon.probeCuda().cards.length > 0 ? "cuda" : "cpu") : options.device;
  try {
    return { kind, device: new addon.Device({ kind, limits: LIMITS, threads, kernels }) };
  } catch (error) {
    throw new UserError(`Cannot open the ${kind} device: ${(error as Error).message}`);
  }
}

export async function runKernelBench(options: KernelBenchOptions): Promise<void> {
  await ensureAddonBuilt({ info: console.error });
  const { kind, device } = openDevice(options);
  const traits = device.traits();
  const all = [...listBenchmarks(kind, traits), ...latentBenchmarks(kind), ...expertsBenchmarks(kind, traits)];
  const benchmarks = all.filter(({ name }) => options.filter?.test(name) ?? true);
  if (benchmarks.length === 0) throw new UserError(`No case matches --filter. Names read like "${all[0].name}".`);

  const seconds = options.milliseconds / 1000;
  const ceilings = findCeilings(device, seconds);
  const cases: CaseFigures[] = [];
  const save = async (): Promise<void> => {
    if (!options.json) return;
    const report = { device: traits.name, kernels: traits.kernels, ceilings, cases };
    await writeFile(options.json, `${JSON.stringify(report, null, 2)}\n`).catch((error: Error) => {
      throw new UserError(`Cannot save the figures: ${error.message}`);
    });
  };
  await save();

  const columns = kind === "cuda" ? COLUMNS : COLUMNS.slice(0, -2);
  const nameWidth = Math.max(...benchmarks.map(({ name }) => name.length));
  const printRow = (name: string, cell: (column: (typeof COLUMNS)[number]) => string): void =>
    console.log(
      `| ${name.padEnd(nameWidth)} | ${columns.map((column) => cell(column).padStart(COLUMN_WIDTH)).join(" | ")} |`,
    );
  const limits = `${ceilings.gigabytesPerSecond.toFixed(0)} GB/s and ${ceilings.teraflops.toPrecision(3)} TFLOPS at 16 bits`;
  console.log(`${traits.name}, ${traits.kernels} kernels. Ceilings: ${limits}, ${ceilings.source}.\n`);
  printRow("Case", ([title]) => title);
  printRow("-".repeat(nameWidth), () => ":".padStart(COLUMN_WIDTH, "-"));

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
      printRow(figures.name, ([, cell]) => cell(figures) ?? "");
      cases.push(figures);
      await save();
    }
  } finally {
    monitor?.stop();
    device.close();
  }
}
