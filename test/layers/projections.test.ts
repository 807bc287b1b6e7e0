import { expect, test } from "vitest";
import { DummyCheckpoint } from "../../src/checkpoint/dummy.js";
import { OutputProjection } from "../../src/layers/projections.js";
import type { Shard } from "../../src/layers/shard.js";
import type { Tensor } from "../../src/program/ops.js";
import type { Recorder } from "../../src/program/recorder.js";
import { sliceColumns } from "../../src/program/tensors.js";
import { runLayer } from "./layer-rig.js";

const BLOCK = 128;

/** Shards that start at these columns of one scale block, in order. Each takes its heads from the input's same columns. */
async function lastOutput(starts: number[]) {
  const build = (shard: Shard) => {
    const source = shard.modules.linear("o_proj", { rows: 16, columns: BLOCK }, false);
    const projections = starts.map((start) => new OutputProjection(shard, source, { start, end: BLOCK }));
    const forward = (recorder: Recorder, rows: Tensor) =>
      starts.map((start, index) => {
        const input = sliceColumns(rows, start, BLOCK - start);
        const write = (output: Tensor) => recorder.add({ op: "copyRows", route: "across", input, output });
        return projections[index].forward(recorder, write, sliceColumns(rows, BLOCK - 16, 16), 1);
      })[starts.length - 1];
    return [BLOCK, forward] as [number, typeof forward];
  };
  const inputAt = (_: number, column: number) => (column < 64 ? Number.NaN : column / BLOCK);
  const run = { checkpoint: new DummyCheckpoint(), format: "block" as const, ranks: 1, rowCounts: [1], inputAt, build };
  return runLayer({ kind: "cpu" }, run);
}

test("one layer's heads do not land in the zeros in front of another's", async () => {
  const alone = await lastOutput([64]);
  expect(alone[0][0][0].every(Number.isFinite)).toBe(true);
  expect(await lastOutput([32, 64])).toEqual(alone);
});
