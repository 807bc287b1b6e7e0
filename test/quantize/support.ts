import { join } from "node:path";
import { expect } from "vitest";
import { Config } from "../../src/checkpoint/config.js";
import { openCheckpoint } from "../../src/checkpoint/folder.js";
import { readFloats, type StoredTensor } from "../../src/checkpoint/stored-tensor.js";
import { readModelSource } from "../../src/model/source.js";
import { readWeights } from "../../src/quant/dequantize.js";
import { ModuleReader } from "../../src/quant/reader.js";
import { recognizeFormat } from "../../src/quant/recognize.js";
import type { LinearShape } from "../../src/quant/stored-linear.js";
import { spawnCli } from "../support/server.js";

export function startQuantize(input: string, output: string, flags: string[]) {
  return spawnCli(["quantize", input, output, "--device", "cpu", "--threads", "2", ...flags]);
}

/** Runs `octavo quantize` into a new folder under `parent`, and reads all of the result. */
export async function quantize(input: string, parent: string, flags: string[]) {
  const folder = join(parent, "out");
  const run = startQuantize(input, folder, flags);
  expect(await run.exited, run.log()).toBe(0);
  const source = await readModelSource({ folder, name: "", dummy: false });
  const checkpoint = await openCheckpoint(folder);
  const tensors = new Map(
    checkpoint.list().map((tensor) => [tensor.name, { ...tensor, values: readFloats(tensor as StoredTensor) }]),
  );
  checkpoint.close();
  async function weightsOf(module: string, shape: LinearShape) {
    const opened = await openCheckpoint(folder);
    const linear = new ModuleReader(opened, recognizeFormat(new Config(source.config))).head(module, shape);
    const values = readWeights(linear, { start: 0, end: shape.rows });
    opened.close();
    return values;
  }
  const scalarOf = (name: string) => tensors.get(name)?.values[0] ?? Number.NaN;
  return { folder, source, tensors, weightsOf, scalarOf, log: run.log() };
}
