import { existsSync } from "node:fs";
import { readdir, readFile, stat, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { Config } from "../checkpoint/config.js";
import { resolveModelFolder } from "../checkpoint/hub/resolve.js";
import { UserError } from "../errors.js";
import type { Shard } from "../layers/shard.js";
import { absentDevice } from "../model/absent-device.js";
import type { ModelSource } from "../model/api.js";
import { findInCatalogue } from "../model/catalogue.js";
import { buildModel } from "../model/load.js";
import { ALONE } from "../model/shard.js";
import { readModelSource } from "../model/source.js";
import { summarizeModel } from "../model/summary.js";
import { loadAddon } from "../program/addon.js";
import { ensureAddonBuilt } from "../program/installed-addon.js";
import { formatBytes, startProgress } from "../progress.js";
import { ATTENTION_SCALE_NAMES } from "../quant/kv-scales.js";
import { recognizeFormat } from "../quant/recognize.js";
import { availableCores } from "../ranks/host.js";
import { placeRanks } from "../ranks/placement.js";
import { loadTextModel } from "../text/text-model.js";
import { type Calibration, calibrate } from "./calibrate.js";
import { convert } from "./convert.js";
import { declare, withDeclaration } from "./declaration.js";
import { publishFolder } from "./publish.js";
import { readSamples } from "./samples.js";
import { measurePerplexity, planScoring, type Scoring } from "./scorer.js";
import { groupModules, parentOf } from "./survey.js";
import { TARGETS, type TargetName } from "./targets.js";

export interface QuantizeOptions {
  format: TargetName;
  sparse?: "2:4";
  calibration?: string;
  eval?: string;
  maxTokens: number;
  device: "auto" | "cpu" | "cuda";
  threads?: number;
  revision?: string;
  downloadDir?: string;
}

/** Results go to standard output, and everything else here. */
const logger = { info: console.error, warn: console.error };

/** Weights in any container, and what describes them. */
const NOT_COPIED =
  /^\.|^(hf_quant_)?config\.json$|\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|gguf|onnx|tflite)(\.index\.json)?$/;

const NO_DEVICE = { name: "", kernels: "", fp8Activations: false, wideActivationRows: 0, graphs: false };

async function withProgress<T>(
  label: string,
  work: (onProgress: (fraction: number) => void) => Promise<T>,
): Promise<T> {
  const progress = startProgress(logger, label, { total: 1, unit: "fraction" });
  return work(progress.update).finally(progress.stop);
}

function readSource(folder: string): Promise<ModelSource> {
  return readModelSource({ folder, name: folder, dummy: false });
}

async function readUnquantized(folder: string): Promise<ModelSource> {
  const source = await readSource(folder);
  const { format } = summarizeModel(source);
  if (!recognizeFormat(new Config(source.config)).quantized) return source;
  throw new UserError(`The model is already quantised (${format}). Start from its 16-bit checkpoint.`);
}

/** Checks every tensor as a server's start would. The checkpoint is open during `use`. */
function withShard<T>(source: ModelSource, use: (shard: Shard) => Promise<T>): Promise<T> {
  return buildModel(absentDevice(NO_DEVICE), planScoring(source), [ALONE, ALONE], ({ shard }) => use(shard));
}

type TextJob = Omit<Scoring, "onProgress">;

async function readTextJob(
  path: string | undefined,
  source: ModelSource,
  options: QuantizeOptions,
): Promise<TextJob | undefined> {
  if (path === undefined) return undefined;
  const { tokenizer } = await loadTextModel(source);
  if (!tokenizer) throw new UserError(`${source.folder} has no tokenizer.json, which --calibration and --eval need`);
  const samples = await readSamples(path, tokenizer, planScoring(source).maxModelLength, options.maxTokens);
  await ensureAddonBuilt(logger);
  const { kind, cards } = await placeRanks({ device: options.device, ranks: 1, dtype: "bf16" }, async () =>
    loadAddon().probeCuda(),
  );
  return { samples, device: { kind, index: cards[0], threads: options.threads ?? availableCores() } };
}

async function copyOtherFiles(from: string, to: string): Promise<void> {
  for (const name of await readdir(from)) {
    if (NOT_COPIED.test(name) || !(await stat(join(from, name)).catch(() => undefined))?.isFile()) continue;
    await writeFile(join(to, name), await readFile(join(from, name)), { flush: true });
  }
}

/** Returns a line for the operator. */
async function writeModel(
  shard: Shard,
  [from, to]: string[],
  options: QuantizeOptions,
  calibration?: Calibration,
): Promise<string> {
  const { format: target, threads = availableCores() } = options;
  const sparse = options.sparse !== undefined;
  const { columnMultiple } = TARGETS[target];
  const all = groupModules(shard);
  const groups = all.filter(([{ columns }]) => columns % columnMultiple === 0);
  const modules = groups.flat();
  const skipped = all.flat().length - modules.length;
  if (skipped > 0)
    logger.warn(`${skipped} linears stay as they are: ${target} needs a multiple of ${columnMultiple} columns`);

  const replaced = new Set(modules.map((module) => module.weight.name));
  const stored = shard.modules.checkpoint.list();
  const copied = stored.filter(({ name }) => !replaced.has(name) && !(calibration && ATTENTION_SCALE_NAMES.test(name)));
  const bytes = await withProgress("Quantising", (onProgress) =>
    convert({ target, sparse, groups, copied, calibration, threads, onProgress }, to),
  );
  const declaration = declare(TARGETS[target], {
    sparse,
    ignored: copied
      .filter(({ name, shape }) => name.endsWith(".weight") && shape.length === 2)
      .map(({ name }) => parentOf(name)),
    uncalibrated:
      calibration && modules.filter(({ weight }) => !calibration.inputs.has(weight.name)).map(({ name }) => name),
    kvScales: (calibration?.caches.size ?? 0) > 0,
  });
  const config = new TextDecoder().decode(await readFile(join(from, "config.json")));
  await writeFile(join(to, "config.json"), withDeclaration(config, declaration), { flush: true });
  await copyOtherFiles(from, to);
  const before = stored.reduce((sum, tensor) => sum + (tensor.bytes ?? 0), 0);
  return `${modules.length} linears in ${target}${sparse ? ", 2:4 sparse" : ""}; ${formatBytes(before)} of weights became ${formatBytes(bytes)}`;
}

async function reportPerplexity(when: string, source: ModelSource, job: TextJob): Promise<number> {
  const perplexity = await withProgress(`Perplexity ${when}`, (onProgress) =>
    measurePerplexity(source, { ...job, onProgress }),
  );
  const tokens = job.samples.reduce((sum, sample) => sum + sample.length - 1, 0);
  console.log(`Perplexity ${when}: ${perplexity.toFixed(3)} (${tokens} tokens, ${job.device.kind})`);
  return perplexity;
}

export async function quantize(input: string, output: string, options: QuantizeOptions): Promise<void> {
  let summary = "";
  let evaluation: TextJob | undefined;
  await publishFolder(output, async (partial) => {
    const known = existsSync(input) || input.includes("/") ? undefined : findInCatalogue(input);
    const { revision, downloadDir } = options;
    const download = { revision, downloadDir, weights: true, logger, checkConfig: readUnquantized };
    const folder = await resolveModelFolder(known?.hubId ?? input, download);
    const source = await readUnquantized(folder);
    summary = await withShard(source, async (shard) => {
      if (shard.modules.plainLinears.size === 0)
        throw new UserError("The model is already quantised. Start from its 16-bit checkpoint.");
      const calibrating = await readTextJob(options.calibration, source, options);
      evaluation = await readTextJob(options.eval, source, options);
      if (evaluation) await reportPerplexity("before", source, evaluation);
      const calibration =
        calibrating &&
        (await withProgress("Calibrating", (onProgress) => calibrate(source, { ...calibrating, onProgress })));
      return writeModel(shard, [folder, partial], options, calibration);
    });
    await withShard(await readSource(partial), async () => {});
  });
  console.log(`Wrote ${output}: ${summary}`);
  if (evaluation) await reportPerplexity("after", await readSource(output), evaluation);
}
