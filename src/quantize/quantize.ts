import { Config } from "../checkpoint/config.js";
import { UserError } from "../errors.js";
import type { Shard } from "../layers/shard.js";
import { absentDevice } from "../model/absent-device.js";
import type { ModelSource } from "../model/api.js";
import { findFolder } from "../model/find-folder.js";
import { buildModel } from "../model/load.js";
import { ALONE } from "../model/shard.js";
import { readModelSource } from "../model/source.js";
import { summarizeModel } from "../model/summary.js";
import { loadAddon } from "../program/addon.js";
import { ensureAddonBuilt } from "../program/installed-addon.js";
import { formatBytes, startProgress } from "../progress.js";
import { recognizeFormat } from "../quant/recognize.js";
import { availableCores } from "../ranks/host.js";
import { placeRanks } from "../ranks/placement.js";
import { loadTextModel } from "../text/text-model.js";
import { calibrate } from "./calibrate.js";
import { publishFolder } from "./publish.js";
import { readSamples } from "./samples.js";
import { measurePerplexity, planScoring, type Scoring } from "./scorer.js";
import { TARGETS, type TargetName } from "./targets.js";
import { type WrittenModel, writeModel } from "./write-model.js";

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
  return buildModel(absentDevice(), planScoring(source), [ALONE, ALONE], ({ shard }) => use(shard));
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

async function reportPerplexity(when: string, source: ModelSource, job: TextJob): Promise<void> {
  const perplexity = await withProgress(`Perplexity ${when}`, (onProgress) =>
    measurePerplexity(source, { ...job, onProgress }),
  );
  const tokens = job.samples.reduce((sum, sample) => sum + sample.length - 1, 0);
  console.log(`Perplexity ${when}: ${perplexity.toFixed(3)} (${tokens} tokens, ${job.device.kind})`);
}

/** Everything that can be refused quickly is, before the slow work starts. */
async function fill(
  input: string,
  to: string,
  options: QuantizeOptions,
): Promise<WrittenModel & { evaluation?: TextJob }> {
  const { revision, downloadDir } = options;
  const from = (await findFolder(input, false, {
    revision,
    downloadDir,
    logger,
    checkConfig: readUnquantized,
  })) as string;
  const source = await readUnquantized(from);
  const result = await withShard(source, async (shard) => {
    const calibrating = await readTextJob(options.calibration, source, options);
    const evaluation = await readTextJob(options.eval, source, options);
    if (evaluation) await reportPerplexity("before", source, evaluation);
    const calibration =
      calibrating &&
      (await withProgress("Calibrating", (onProgress) => calibrate(source, { ...calibrating, onProgress })));
    const { format: target, threads = availableCores() } = options;
    const job = { target, sparse: options.sparse !== undefined, calibration, threads };
    const written = await withProgress("Quantising", (onProgress) =>
      writeModel(shard, from, to, { ...job, onProgress }),
    );
    return { ...written, evaluation };
  });
  await withShard(await readSource(to), async () => {});
  return result;
}

export async function quantize(input: string, output: string, options: QuantizeOptions): Promise<void> {
  const { format, sparse } = options;
  const result = await publishFolder(output, (partial) => fill(input, partial, options));
  const { linears, skipped, bytesBefore, bytesAfter, evaluation } = result;
  const sizes = `${formatBytes(bytesBefore)} of weights became ${formatBytes(bytesAfter)}`;
  console.log(`Wrote ${output}: ${linears} linears in ${format}${sparse ? `, ${sparse} sparse` : ""}; ${sizes}`);
  if (skipped > 0) {
    logger.warn(
      `${skipped} stay as they were: ${format} needs a multiple of ${TARGETS[format].columnMultiple} columns`,
    );
  }
  if (evaluation) await reportPerplexity("after", await readSource(output), evaluation);
}
