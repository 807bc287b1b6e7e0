/** Fills a folder with a model's quantised weights, its config and its other files. */

import { createReadStream } from "node:fs";
import { readdir, readFile, stat, writeFile } from "node:fs/promises";
import { join } from "node:path";
import type { Shard } from "../layers/shard.js";
import { ATTENTION_SCALE_NAMES } from "../quant/kv-scales.js";
import { type Conversion, convert } from "./convert.js";
import { declare, withDeclaration } from "./declaration.js";
import { groupModules, parentOf } from "./survey.js";
import { TARGETS } from "./targets.js";

/** Weights in any container, and what describes them. */
const NOT_COPIED =
  /^\.|^(hf_quant_)?config\.json$|\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|gguf|onnx|tflite)(\.index\.json)?$/;

export interface WrittenModel {
  linears: number;
  /** Linears of a width that the format cannot take. */
  skipped: number;
  bytesBefore: number;
  bytesAfter: number;
}

async function copyOtherFiles(from: string, to: string): Promise<void> {
  for (const name of await readdir(from)) {
    if (NOT_COPIED.test(name) || !(await stat(join(from, name)).catch(() => undefined))?.isFile()) continue;
    await writeFile(join(to, name), createReadStream(join(from, name)), { flush: true });
  }
}

/** `shard` is the whole of the model in the folder `from`. */
export async function writeModel(
  shard: Shard,
  from: string,
  to: string,
  job: Omit<Conversion, "groups" | "copied">,
): Promise<WrittenModel> {
  const { sparse, calibration } = job;
  const target = TARGETS[job.target];
  const all = groupModules(shard);
  // A layer's two stacks of experts have one parent, and must be unstacked together or not at all.
  const unfit = all.flat().filter(({ columns }) => columns % target.columnMultiple !== 0);
  const kept = new Set(unfit.map(({ weight }) => parentOf(weight.name)));
  const groups = all.filter(([{ weight }]) => !kept.has(parentOf(weight.name)));
  const modules = groups.flat();
  const replaced = new Set(modules.map((module) => module.weight.name));
  const stored = shard.modules.checkpoint.list();
  const copied = stored.filter(({ name }) => !replaced.has(name) && !(calibration && ATTENTION_SCALE_NAMES.test(name)));
  const bytesAfter = await convert({ ...job, groups, copied }, to);

  const matrices = copied.filter(({ name, shape }) => name.endsWith(".weight") && shape.length === 2);
  const unseen = calibration && modules.filter(({ weight }) => !calibration.inputs.has(weight.name));
  const declaration = declare(target, {
    sparse,
    ignored: matrices.map(({ name }) => parentOf(name)),
    uncalibrated: unseen?.map(({ name }) => name),
    kvScales: (calibration?.caches.size ?? 0) > 0,
  });
  const config = new TextDecoder().decode(await readFile(join(from, "config.json")));
  await writeFile(join(to, "config.json"), withDeclaration(config, declaration), { flush: true });
  await copyOtherFiles(from, to);
  const bytesBefore = stored.reduce((sum, tensor) => sum + (tensor.bytes ?? 0), 0);
  return { linears: modules.length, skipped: all.flat().length - modules.length, bytesBefore, bytesAfter };
}
