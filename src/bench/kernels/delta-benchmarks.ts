import type { DeviceOptions } from "../../program/addon.js";
import { buildStep } from "../../program/build-step.js";
import { DELTA_DEFERRED_ROWS } from "../../program/ops.js";
import { tensorBytes } from "../../program/tensors.js";
import { type Benchmark, ROTATION_BYTES, type Workload } from "./benchmarks.js";
import { type DeltaCase, placeDelta, reserveDeltaSlots } from "./delta-case.js";
import type { Testbed } from "./testbed.js";

type Batch = readonly [sequences: number, rows: number];

// biome-ignore format: a table
const SUITES: Record<DeviceOptions["kind"], { shapes: DeltaCase[]; batches: Batch[] }> = {
  // Qwen3-Next, Qwen3.5-9B and Kimi-Linear.
  cuda: {
    shapes: [{ keyHeads: 16, heads: 32, headSize: 128 }, { keyHeads: 32, heads: 32, headSize: 128, kda: true }],
    batches: [[1, 1], [16, 1], [64, 1], [256, 1], [1, 4], [1, 8], [1, 16], [1, 32], [1, 64], [1, 512], [1, 4096], [1, 16384], [32, 16], [32, 128]],
  },
  // Qwen3.5-0.8B.
  cpu: { shapes: [{ keyHeads: 16, heads: 16, headSize: 128 }], batches: [[1, 1], [16, 1], [1, 512]] },
};

/** Enough to hide the start of a step. */
const FEWEST_COPIES = 4;

function deltaBenchmark(kind: DeviceOptions["kind"], spec: DeltaCase, [sequences, rows]: Batch): Benchmark {
  const runs = Array.from({ length: sequences }, (_, slot) => ({
    stream: slot,
    position: 0,
    rows,
    state: slot,
    savedStates: [slot],
  }));
  const place = (bed: Testbed): Workload => {
    const op = placeDelta(bed, spec, reserveDeltaSlots(bed, spec, sequences), runs);
    const writtenShare = kind === "cuda" && rows === 1 ? 1 / (DELTA_DEFERRED_ROWS + 1) : 1;
    const bytes = (1 + writtenShare) * tensorBytes(op.states) + tensorBytes(op.queries) + tensorBytes(op.output);
    const length = Math.max(FEWEST_COPIES, Math.ceil(ROTATION_BYTES / bytes));
    return {
      ops: Array.from({ length }, () => ({ ...op, ...reserveDeltaSlots(bed, spec, sequences) })),
      step: buildStep(runs),
      capturable: rows === 1,
      bytes,
      flops: 6 * sequences * rows * spec.heads * spec.headSize ** 2,
    };
  };
  const shape = `${spec.keyHeads}/${spec.heads}x${spec.headSize}${spec.kda ? " kda" : ""}`;
  return { name: `delta ${shape} streams=${sequences} rows=${rows}`, place };
}

export function deltaBenchmarks(kind: DeviceOptions["kind"]): Benchmark[] {
  const { shapes, batches } = SUITES[kind];
  return shapes.flatMap((shape) => batches.map((batch) => deltaBenchmark(kind, shape, batch)));
}
