import type { NativeDevice } from "../../program/addon.js";
import { quantile } from "../serve/figures.js";
import { type Benchmark, linearBenchmark } from "./benchmarks.js";
import { Testbed } from "./testbed.js";

export interface Timing {
  microseconds: number;
  gigabytesPerSecond: number;
  teraflops: number;
  /** Whether it multiplied in FP8. */
  fp8: boolean;
}

export interface Ceilings {
  gigabytesPerSecond: number;
  /** With 16-bit inputs. FP8 tensor cores run at twice this. */
  teraflops: number;
  source: string;
}

/** Measured with a kernel that only reads memory, and with cuBLASLt's FP8 GEMM at 8192³. */
const KNOWN_CEILINGS: Record<string, Omit<Ceilings, "source">> = {
  "NVIDIA H100 80GB HBM3": { gigabytesPerSecond: 3160, teraflops: 1360 / 2 },
};
const FEWEST_RUNS = 3;

/** The median of runs that last `seconds` in all, by the device's own clock, after one to warm up. */
export function measure(device: NativeDevice, benchmark: Benchmark, seconds: number): Timing {
  const bed = new Testbed(device);
  const { ops, step, capturable, bytes, flops, fp8 = false } = benchmark.place(bed);
  const program = device.compile(ops, { capture: capturable && device.traits().graphs });
  const run = (): number => {
    device.run(program, step);
    return device.wait();
  };
  run();
  const milliseconds: number[] = [];
  const deadline = performance.now() + 1000 * seconds;
  while (milliseconds.length < FEWEST_RUNS || performance.now() < deadline) milliseconds.push(run());
  device.release(program);
  bed.free();
  const microseconds = (1000 * quantile(Float64Array.from(milliseconds).sort(), 0.5)) / ops.length;
  return { microseconds, gigabytesPerSecond: bytes / microseconds / 1e3, teraflops: flops / microseconds / 1e6, fp8 };
}

/** On a device with no known figures, the ceilings are what the two most favourable linears reach. */
export function findCeilings(device: NativeDevice, seconds: number): Ceilings {
  const { name, graphs } = device.traits();
  if (name in KNOWN_CEILINGS) return { ...KNOWN_CEILINGS[name], source: "measured for this model of card" };
  const time = (rows: number, n: number): Timing =>
    measure(device, linearBenchmark("ceiling", { rows, n, k: 4096, weights: "bf16" }), seconds);
  return {
    gigabytesPerSecond: time(1, 32_768).gigabytesPerSecond,
    teraflops: time(graphs ? 4096 : 192, 8192).teraflops,
    source: "reached just now by large bf16 linears",
  };
}

/** The share of whichever ceiling binds. */
export function shareOfCeiling({ gigabytesPerSecond, teraflops, fp8 }: Timing, ceilings: Ceilings): number {
  return Math.max(gigabytesPerSecond / ceilings.gigabytesPerSecond, teraflops / ceilings.teraflops / (fp8 ? 2 : 1));
}
