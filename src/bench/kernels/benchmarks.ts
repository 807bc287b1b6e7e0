/** What the suites of benchmarks share. */

import { buildStep, decodeStep } from "../../program/build-step.js";
import type { Op, Tensor } from "../../program/ops.js";
import { matrixBytes, tensorBytes } from "../../program/tensors.js";
import { type LinearCase, linearData, placeLinear, placeLinearWeights, tensorCoreGain } from "./linear-case.js";
import { randomTensor } from "./random.js";
import type { Testbed } from "./testbed.js";

/** Copies of one op, and what each must read and compute. */
export interface Workload {
  ops: Op[];
  step: Int32Array;
  /** Whether a server would replay it as a graph. */
  capturable: boolean;
  bytes: number;
  flops: number;
  /** As `tensorCoreGain` gives it. */
  gain?: number;
}

export interface Benchmark {
  name: string;
  place(bed: Testbed): Workload;
}

/** With `shared`, all sequences have their context in the same blocks. */
export type Batch = readonly [sequences: number, context: number, rows: number, shared?: boolean];

/** Copies take turns over this much memory, which is more than any cache holds. */
export const ROTATION_BYTES = 200e6;
const MOST_COPIES = 256;
export const MOST_CAPTURED_ROWS = 256;
const FEWEST_CAPTURED_OPS = 48;

export function copies<T>(bytes: number, make: (index: number) => T, most = MOST_COPIES): T[] {
  return Array.from({ length: Math.min(Math.ceil(ROTATION_BYTES / bytes), MOST_COPIES, most) }, (_, index) =>
    make(index),
  );
}

/** A graph's launch takes as long as a small product, so copies repeat until there are enough to share it. */
export function inLaps<T>(rotation: T[], captured: boolean): T[] {
  return new Array<T[]>(captured ? Math.ceil(FEWEST_CAPTURED_OPS / rotation.length) : 1).fill(rotation).flat();
}

export function stepOfRows(rows: number): Pick<Workload, "step" | "capturable"> {
  const capturable = rows <= MOST_CAPTURED_ROWS;
  return { step: capturable ? decodeStep(rows) : buildStep([{ rows }]), capturable };
}

export function linearBenchmark(name: string, spec: LinearCase): Benchmark {
  const place = (bed: Testbed): Workload => {
    const data = linearData(spec);
    const op = placeLinear(bed, spec, data);
    const weightBytes = matrixBytes(op.weight);
    const rotation = copies(weightBytes, () => ({ ...op, ...placeLinearWeights(bed, spec, data) }));
    return {
      ops: inLaps(rotation, bed.device.traits().graphs && spec.rows <= MOST_CAPTURED_ROWS),
      ...stepOfRows(spec.rows),
      bytes: weightBytes + tensorBytes(op.input) + tensorBytes(op.output),
      flops: 2 * spec.rows * spec.n * spec.k,
      gain: tensorCoreGain(spec, bed.device.traits()),
    };
  };
  return { name, place };
}

/** A cache's order is private, but random numbers are random in any order. */
export function fillRandomly(bed: Testbed, cache: Tensor): Tensor {
  const total = tensorBytes(cache);
  const spread = { mean: 0, deviation: cache.dtype === "f8" ? 48 : 1 };
  const { bytes } = randomTensor(cache.dtype, Math.min(cache.rows, 256), cache.columns, 1, spread);
  for (let done = 0; done < total; done += bytes.length) {
    bed.device.upload(cache.buffer, cache.offset + done, bytes.subarray(0, total - done));
  }
  return cache;
}
