import { describe, expect, test } from "vitest";
import { loadModel, measureModel } from "../../src/model/load.js";
import { readModelSource } from "../../src/model/source.js";
import { queueSteps } from "../../src/ranks/queued-steps.js";
import { listGroups } from "../../src/ranks/topology.js";
import { scratchFolder, serve } from "../e2e/helpers.js";
import { writeTestCheckpoint } from "../support/checkpoints.js";
import { ListingDevice, testPlan } from "../support/listing-device.js";
import { scalar } from "../support/stored-tensors.js";
import { CRAMPED, mixedReplies } from "./support.js";

const ALONE = { rank: 0, size: 1 };

test("three stages with a tied embedding give the bits of one", async () => {
  const config = { num_hidden_layers: 4, hidden_size: 136, head_dim: 16 };
  const { folder } = await writeTestCheckpoint(scratchFolder(), { architecture: "qwen2", format: "block", config });
  const [whole, staged] = await Promise.all(["1", "3"].map((stages) => serve(folder, [...CRAMPED, "-pp", stages])));
  expect(await mixedReplies(staged)).toEqual(await mixedReplies(whole));
  expect(await staged.metric("vllm:num_preemptions_total")).toBeGreaterThan(0);
});

describe("a stage", () => {
  test("holds its own layers, and a tied embedding only at the two ends", async () => {
    const source = await readModelSource({ name: "llama-3.2-1b", dummy: true });
    const plan = testPlan(source, { dtype: "bf16" });
    const stages = await Promise.all([0, 1, 2].map((rank) => measureModel(plan, ALONE, { rank, size: 3 })));
    const [table, layer] = [128_256 * 2048 * 2, (3072 + 2048 + 3 * 8192) * 2048 * 2];
    expect(stages.flatMap(({ layers }) => [layers.start, layers.end])).toEqual([0, 6, 6, 11, 11, 16]);
    for (const [stage, bytes] of [table + 6 * layer, 5 * layer, 5 * layer + table].entries()) {
      expect(stages[stage].residentBytes / bytes).toBeCloseTo(1, 3);
    }
    expect(stages.map(({ blockBytes }) => blockBytes / (16 * 2 * 512 * 2))).toEqual([6, 5, 5]);
    expect(stages.map(({ positionBytes }) => positionBytes > 0)).toEqual([true, false, true]);
  });

  test.each([
    ["lacks tensor model.layers.1.mlp", (tensors) => tensors.delete("model.layers.1.mlp.up_proj.weight")],
    ["not account for: model.layers.1.extra", (tensors) => tensors.set("model.layers.1.extra", scalar(1))],
  ])("checks the others' tensors too: %s", async (message, edit) => {
    const options = { architecture: "qwen3", format: "bf16", config: { hidden_size: 16 }, edit } as const;
    const { folder, config } = await writeTestCheckpoint(scratchFolder(), options);
    const plan = testPlan({ folder, config, dummy: false });
    await expect(loadModel(new ListingDevice(), plan, ALONE, () => {}, { rank: 0, size: 2 })).rejects.toThrow(message);
  });
});

test("rank 0 is in the last stage, and a pipeline group takes one rank from each", () => {
  const groups = listGroups({ tensorRanks: 2, stages: 3, nodes: 1 }).map(({ name, ranks }) => `${name} ${ranks}`);
  expect(groups.sort()).toEqual(["pipeline 4,2,0", "pipeline 5,3,1", "tensor 0,1", "tensor 2,3", "tensor 4,5"]);
});

test.each([
  [false, "| run0 wait run1 resume9 wait"],
  [true, "run0 run1 resume9 run2 | wait run3 wait run4"],
])("the last stage takes five steps at once, and starts them in order (asynchronous: %s)", (asynchronous, expected) => {
  const calls: string[] = [];
  const device = {
    run: ([word]: Int32Array) => void calls.push(`run${word}`),
    resume: ([word]: Int32Array) => void calls.push(`resume${word}`),
    wait: () => calls.push("wait"),
  };
  const queue = queueSteps(device, asynchronous);
  const reused = new Int32Array(1);
  for (const step of [0, 1, 2, 3, 4]) {
    queue.run(reused.fill(step));
    if (step === 1) queue.resume(reused.fill(9));
  }
  calls.push("|");
  queue.wait();
  queue.wait();
  expect(calls.join(" ")).toBe(expected);
});
