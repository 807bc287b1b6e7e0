import { setTimeout } from "node:timers/promises";
import type { NativeDevice } from "../../program/addon.js";
import { GRAPH_SEQUENCE_ROWS } from "../../program/buckets.js";
import { buildStep } from "../../program/build-step.js";
import { tensorBytes } from "../../program/tensors.js";
import { storedBytes } from "../../program/weight-traffic.js";
import { copies, inLaps } from "../kernels/benchmarks.js";
import type { CardMonitor, CardState } from "../kernels/card-monitor.js";
import { placeLinearWeights, tensorCoreGain } from "../kernels/linear-case.js";
import { medianMilliseconds } from "../kernels/measure.js";
import { Testbed } from "../kernels/testbed.js";
import type { GemmCase } from "./cases.js";
import { largestError, placeProduct, productData } from "./product.js";

export interface GemmTiming extends CardState {
  /** One product's weights as the device holds them, with all their scales and places. */
  weightBytes: number;
  /** See `largestError`. */
  error: number;
  burstTeraflops: number;
  /** The rest are of the sustained run, and for a whole batch. */
  teraflops: number;
  microseconds: number;
  gigabytesPerSecond: number;
  /** How many times the 16-bit rate the tensor cores can reach on it. */
  gain: number;
}

/** A card limits its power over tens of milliseconds, so a burst is shorter than that, and follows a rest. */
const BURST_SECONDS = 0.005;
const REST_SECONDS = 0.2;
/** Weights rotate through more than a cache holds, unless that makes one run much longer than this. */
const RUN_MEGAFLOPS = { cuda: 2e6, cpu: 5e3 };

/** A graph spares small products the host's launches. */
const MOST_CAPTURED_ROWS = 2048;

function stepOf(rows: number, sequenceRows: number): Int32Array {
  const length = Math.ceil(rows / sequenceRows);
  return buildStep(
    Array.from({ length }, (_, index) => ({ rows: Math.min(sequenceRows, rows - index * sequenceRows) })),
  );
}

/** Times a burst, then `seconds` of load, of which the second half counts. */
export async function measureGemm(
  device: NativeDevice,
  { linear, batch, m, n, k }: GemmCase,
  seconds: number,
  monitor?: CardMonitor,
): Promise<GemmTiming> {
  const bed = new Testbed(device);
  const data = productData(linear);
  const products = Array.from({ length: batch }, () => placeProduct(bed, linear, data));
  const [{ input, output }] = products;
  const weightBytes = storedBytes(products[0]);
  const bytes = batch * (weightBytes + tensorBytes(input) + tensorBytes(output));
  const megaflops = (2 * batch * m * n * k) / 1e6;
  const { graphs } = device.traits();
  const mostCopies = Math.ceil((graphs ? RUN_MEGAFLOPS.cuda : RUN_MEGAFLOPS.cpu) / megaflops);
  const rotation = copies(
    batch * weightBytes,
    (index) =>
      products.map((product) => (index > 0 ? { ...product, ...placeLinearWeights(bed, linear, data) } : product)),
    mostCopies,
  ).flat();

  const capture = graphs && m <= MOST_CAPTURED_ROWS;
  const ops = inLaps(rotation, capture).slice(0, batch * mostCopies);
  const program = device.compile(ops, { capture });
  const step = stepOf(m, capture ? GRAPH_SEQUENCE_ROWS : m);
  const microsecondsOver = (span: number): number =>
    (1000 * batch * medianMilliseconds(device, program, step, span)) / ops.length;
  device.run(program, step);
  device.wait();
  const error = Math.max(...products.map((product) => largestError(bed, product, data)));

  await setTimeout(1000 * Math.min(REST_SECONDS, seconds));
  const burst = microsecondsOver(BURST_SECONDS);
  microsecondsOver(seconds / 2);
  const microseconds = microsecondsOver(seconds / 2);
  const state = await monitor?.read();
  device.release(program);
  bed.free();

  return {
    weightBytes,
    error,
    burstTeraflops: megaflops / burst,
    teraflops: megaflops / microseconds,
    microseconds,
    gigabytesPerSecond: bytes / microseconds / 1e3,
    gain: tensorCoreGain(linear, device.traits()),
    ...state,
  };
}
