import { hostTensor } from "../../src/bench/kernels/random.js";
import type { Checkpoint } from "../../src/checkpoint/checkpoint.js";
import { Config } from "../../src/checkpoint/config.js";
import type { Shard } from "../../src/layers/shard.js";
import type { ModelPlan } from "../../src/model/api.js";
import { createShard } from "../../src/model/shard.js";
import { type DeviceOptions, loadAddon } from "../../src/program/addon.js";
import { decodeStep } from "../../src/program/build-step.js";
import type { Tensor } from "../../src/program/ops.js";
import { planArena } from "../../src/program/planner.js";
import { Recorder } from "../../src/program/recorder.js";
import { roundUp, tensorBytes } from "../../src/program/tensors.js";
import { recognizeFormat } from "../../src/quant/recognize.js";
import { runTransfers } from "../../src/quant/transfer.js";
import { rowOf } from "../program/ops/numbers.js";
import { TEST_FORMATS, type TestFormat } from "../support/checkpoint-formats.js";
import { testPlan } from "../support/listing-device.js";

export type DeviceChoice = Pick<DeviceOptions, "kind" | "kernels" | "deterministic">;

export interface LayerRun {
  checkpoint: Checkpoint;
  format: TestFormat;
  ranks: number;
  plan?: Partial<ModelPlan>;
  /** One step for each. */
  rowCounts: number[];
  inputAt(row: number, column: number): number;
  /** Gives the width of the rank's input, and its forward pass. */
  build(shard: Shard): [columns: number, forward: (recorder: Recorder, input: Tensor) => Tensor];
}

/** Loads one rank's part of a layer, and gives the rows of each step as they are before any all-reduce. */
async function runRank(choice: DeviceChoice, run: LayerRun, rank: number) {
  const most = Math.max(...run.rowCounts);
  const limits = { tokens: most, sequences: most, outputs: most, words: 1 << 16 };
  const plan = testPlan({ config: {}, dummy: false }, { dtype: "bf16", limits, ...run.plan });
  const device = new (loadAddon().Device)({ ...choice, limits, threads: 1 });
  try {
    const format = recognizeFormat(new Config({ quantization_config: TEST_FORMATS[run.format].quantizationConfig }));
    const shard = createShard(device, plan, { rank, size: run.ranks }, run.checkpoint, format);
    const [width, forward] = run.build(shard);
    await runTransfers(device, shard.weights.transfers, () => {});
    const columns = roundUp(width, 16);
    const input = shard.memory.zeros(plan.dtype, most, columns);
    const values = new Float32Array(most * columns).map((_, i) => run.inputAt(Math.floor(i / columns), i % columns));
    device.upload(input.buffer, 0, hostTensor(plan.dtype, most, values).bytes);
    const { fp8Activations, wideActivationRows } = device.traits();
    return run.rowCounts.map((rows) => {
      const shape = {
        tokens: rows,
        outputs: rows,
        capture: false,
        quantize: fp8Activations && rows > wideActivationRows,
      };
      const recorder = new Recorder(shape, plan.dtype, shard.memory.zeros("i32", 1, 2));
      const output = forward(recorder, { ...input, rows });
      const ops = recorder.finish().filter(({ op }) => op !== "allReduce");
      // The selection is not run. As a later use of the output, it gets that view placed.
      const arena = planArena([...ops, { op: "selectOutputs", input: output, output: input }]);
      arena.place(device.allocate(arena.bytes));
      device.run(device.compile(ops, { capture: false }), decodeStep(rows));
      device.wait();
      const host = { ...output, bytes: new Uint8Array(tensorBytes(output)) };
      device.download(output.buffer, output.offset, host.bytes);
      return Array.from({ length: rows }, (_, row) => rowOf(host, row).subarray(0, output.columns));
    });
  } finally {
    device.close();
  }
}

/** For each row of each step, what every rank gives. */
export async function runLayer(choice: DeviceChoice, run: LayerRun) {
  const ranks: Float32Array[][][] = [];
  for (let rank = 0; rank < run.ranks; rank++) ranks.push(await runRank(choice, run, rank));
  return ranks[0].map((rows, step) => rows.map((_, row) => ranks.map((steps) => steps[step][row])));
}

export function sumOfRanks(parts: Float32Array[], columns: number) {
  return new Float32Array(columns).map((_, column) => parts.reduce((sum, part) => sum + part[column], 0));
}
