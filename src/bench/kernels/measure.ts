import type { NativeDevice, ProgramId } from "../../program/addon.js";
import { datasheetPeak, type Peak } from "../cards.js";
import { quantile } from "../serve/figures.js";
import { type Benchmark, linearBenchmark } from "./benchmarks.js";
import { Testbed } from "./testbed.js";

export interface Timing {
  microseconds: number;
  gigabytesPerSecond: number;
  teraflops: number;
  /** How many times the 16-bit rate the tensor cores can reach on it. */
  gain: number;
}

export interface Ceilings {
  gigabytesPerSecond: number;
  /** With 16-bit inputs. */
  teraflops: number;
  description: string;
}

/** In GB/s, measured with a kernel that only reads memory. */
const KNOWN_BANDWIDTHS: Record<string, number> = { "NVIDIA H100 80GB HBM3": 3160 };
const FEWEST_RUNS = 3;

/** Of runs that last `seconds` in all, by the device's own clock. */
export function medianMilliseconds(
  device: NativeDevice,
  program: ProgramId,
  step: Int32Array,
  seconds: number,
): number {
  const milliseconds: number[] = [];
  const deadline = performance.now() + 1000 * seconds;
  while (milliseconds.length < FEWEST_RUNS || performance.now() < deadline) {
    device.run(program, step);
    milliseconds.push(device.wait());
  }
  return quantile(Float64Array.from(milliseconds).sort(), 0.5);
}

export function measure(device: NativeDevice, benchmark: Benchmark, seconds: number): Timing {
  const bed = new Testbed(device);
  const { ops, step, capturable, bytes, flops, gain = 1 } = benchmark.place(bed);
  const program = device.compile(ops, { capture: capturable && device.traits().graphs });
  device.run(program, step);
  device.wait();
  const microseconds = (1000 * medianMilliseconds(device, program, step, seconds)) / ops.length;
  device.release(program);
  bed.free();
  return { microseconds, gigabytesPerSecond: bytes / microseconds / 1e3, teraflops: flops / microseconds / 1e6, gain };
}

const REACHED = "reached just now by a large bf16 linear";

function timeFavourableLinear(device: NativeDevice, rows: number, n: number, seconds: number): Timing {
  return measure(device, linearBenchmark("ceiling", { rows, n, k: 4096, weights: "bf16" }), seconds);
}

/** For a device with no datasheet here. */
export function measurePeak(device: NativeDevice, seconds: number): Peak {
  const { teraflops } = timeFavourableLinear(device, device.traits().graphs ? 4096 : 192, 8192, seconds);
  return { teraflops, source: REACHED };
}

export function findCeilings(device: NativeDevice, seconds: number): Ceilings {
  const { name } = device.traits();
  const known = KNOWN_BANDWIDTHS[name];
  const gigabytesPerSecond = known ?? timeFavourableLinear(device, 1, 32_768, seconds).gigabytesPerSecond;
  const { teraflops, source } = datasheetPeak(name) ?? measurePeak(device, seconds);
  const memory = `${gigabytesPerSecond.toFixed(0)} GB/s, ${known ? "measured for this model of card" : REACHED}`;
  return {
    gigabytesPerSecond,
    teraflops,
    description: `${memory}; ${teraflops.toPrecision(3)} TFLOPS at 16 bits, ${source}`,
  };
}

/** The share of whichever ceiling binds. */
export function shareOfCeiling({ gigabytesPerSecond, teraflops, gain }: Timing, ceilings: Ceilings): number {
  return Math.max(gigabytesPerSecond / ceilings.gigabytesPerSecond, teraflops / ceilings.teraflops / gain);
}
