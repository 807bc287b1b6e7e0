import { join } from "node:path";
import { expect, test } from "vitest";
import { Config } from "../../src/checkpoint/config.js";
import { openCheckpoint } from "../../src/checkpoint/folder.js";
import { RowParallelLinear } from "../../src/layers/linear.js";
import type { RankGroup } from "../../src/layers/shard.js";
import { createShard } from "../../src/model/shard.js";
import { loadAddon } from "../../src/program/addon.js";
import { decodeStep } from "../../src/program/build-step.js";
import { planArena } from "../../src/program/planner.js";
import { Recorder } from "../../src/program/recorder.js";
import { recognizeFormat } from "../../src/quant/recognize.js";
import { runTransfers } from "../../src/quant/transfer.js";
import { TEST_FORMATS } from "../support/checkpoint-formats.js";
import { testPlan } from "../support/listing-device.js";
import { scratchFolders } from "../support/scratch-folders.js";
import { scalar, type TestTensor, writeSafetensors } from "../support/stored-tensors.js";

const ROWS = 16;
const COLUMNS = 512;
const BF16_ONE = 0x3f80;
const BF16_SIXTEEN = 0x4180;

/**
 * With an input of ones, rank 0's product is at least 256 + 1, and each other rank's at most 6. BF16 cannot hold an
 * odd number above 256, so the 1 survives only if the bias of -256 comes before the rounding.
 */
function moduleTensors(format: "bf16" | "tensor"): [string, TestTensor][] {
  const values = new Float32Array(ROWS * COLUMNS);
  for (let row = 0; row < ROWS; row++) {
    for (const [column, value] of [
      [0, 256],
      [1, 1],
      [128, 2],
      [256, 2],
      [384, 2],
    ])
      values[row * COLUMNS + column] = value;
  }
  return [
    ["layer.weight", { dtype: format === "bf16" ? "BF16" : "F8_E4M3", shape: [ROWS, COLUMNS], values }],
    ["layer.weight_scale", scalar(1)],
    ["layer.bias", { dtype: "BF16", shape: [ROWS], values: new Float32Array(ROWS).fill(-256) }],
  ];
}

/** What one rank hands to the all-reduce, for an input of ones and a residual of 16. */
async function partialSum(kind: "cpu" | "cuda", folder: string, format: "bf16" | "tensor", group: RankGroup) {
  const plan = testPlan({ config: {}, dummy: false }, { dtype: "bf16" });
  const device = new (loadAddon().Device)({ kind, limits: plan.limits, threads: 1 });
  const checkpoint = await openCheckpoint(folder);
  try {
    const config = new Config({ quantization_config: TEST_FORMATS[format].quantizationConfig });
    const shard = createShard(device, plan, group, checkpoint, recognizeFormat(config));
    const width = COLUMNS / group.size;
    const stored = shard.modules.linear("layer", { rows: ROWS, columns: COLUMNS }, true);
    const layer = new RowParallelLinear(shard, stored, { start: group.rank * width, end: (group.rank + 1) * width });
    await runTransfers(device, shard.weights.transfers, () => {});

    const filled = (columns: number, bits: number) => {
      const tensor = shard.memory.zeros("bf16", 1, columns);
      device.upload(tensor.buffer, 0, new Uint16Array(columns).fill(bits));
      return tensor;
    };
    const history = shard.memory.zeros("i32", 1, 2);
    const recorder = new Recorder({ tokens: 1, outputs: 1, capture: false, quantize: false }, "bf16", history);
    const output = layer.forward(recorder, filled(width, BF16_ONE), filled(ROWS, BF16_SIXTEEN), 1);
    const ops = recorder.finish();
    expect(ops.map(({ op }) => op)).toEqual(group.size === 1 ? ["linear"] : ["linear", "allReduce"]);
    const arena = planArena(ops);
    arena.place(device.allocate(arena.bytes));
    device.run(device.compile([ops[0]], { capture: false }), decodeStep(1));
    device.wait();
    const bits = new Uint16Array(ROWS);
    device.download(output.buffer, output.offset, bits);
    return new Float32Array(Uint32Array.from(bits, (value) => value << 16).buffer);
  } finally {
    checkpoint.close();
    device.close();
  }
}

export function testRowParallelBias(kind: "cpu" | "cuda") {
  const newFolder = scratchFolders();
  test.each(["bf16", "tensor"] as const)(
    "a row-parallel bias on %s weights counts once, before rounding",
    async (format) => {
      const folder = newFolder();
      await writeSafetensors(join(folder, "model.safetensors"), moduleTensors(format));
      for (const size of [1, 2, 4]) {
        const sums = new Float32Array(ROWS);
        for (let rank = 0; rank < size; rank++) {
          const partial = await partialSum(kind, folder, format, { rank, size });
          sums.set(sums.map((sum, row) => sum + partial[row]));
        }
        expect([...sums], `${size} ranks`).toEqual(Array(ROWS).fill(16 + (256 + 1 + 3 * 2) - 256));
      }
    },
  );
}
