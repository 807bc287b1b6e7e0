import { once } from "node:events";
import { MessageChannel } from "node:worker_threads";
import type { Logger } from "pino";
import type { Engine } from "../engine/api.js";
import { stepLimits } from "../engine/batch.js";
import { splitMemory } from "../engine/memory-split.js";
import { UserError } from "../errors.js";
import type { ModelPlan, ModelSource, ModelSummary } from "../model/api.js";
import { type DeviceOptions, loadAddon } from "../program/addon.js";
import { formatBytes, startProgress } from "../progress.js";
import { blocksOnCards, blocksOnHost, fitContext } from "./cache-size.js";
import { availableCores, availableMemoryBytes } from "./host.js";
import { setUpNccl } from "./nccl.js";
import { type Placement, type PlacementOptions, placeRanks } from "./placement.js";
import type { LoadReport } from "./rank.js";
import { RankGroup } from "./rank-group.js";
import { RankedEngine } from "./ranked-engine.js";
import { createStepRing } from "./step-channel.js";

export interface Model {
  source: ModelSource;
  summary: ModelSummary;
}

/** What is left out depends on the device or the model. */
export interface EngineOptions
  extends PlacementOptions,
    Pick<ModelPlan, "quantize" | "kvCache" | "blockSize" | "eager" | "expertParallel" | "deterministic"> {
  /** The ranks start, and CUDA initialises, while this is still being found. */
  model: Promise<Model>;
  /** Called when the ranks have their orders. From then on, blocking this thread does not hold up the loading. */
  onLoading(): void;
  logger: Logger;
  gpuMemoryUtilization: number;
  prefixCaching: boolean;
  maxModelLength?: number;
  maxSequences?: number;
  maxStepTokens?: number;
  blockCount?: number;
  /** For each rank. */
  threads?: number;
  kernels?: string;
  stepTimeoutSeconds?: number;
}

const MEMORY_ADVICE =
  "If the weights do not fit, use --quantization fp8 or more ranks. Otherwise lower --gpu-memory-utilization, " +
  "--num-gpu-blocks-override or --max-num-batched-tokens.";

function planModel(options: EngineOptions, { source, summary }: Model, { defaults }: Placement): ModelPlan {
  const { ranks, dtype, quantize, kvCache, blockSize, eager, maxModelLength = summary.maxPositions } = options;
  if (ranks > summary.heads) {
    throw new UserError(
      `The model has ${summary.heads} attention heads. Lower --tensor-parallel-size to that or less.`,
    );
  }
  if (maxModelLength > summary.maxPositions) {
    throw new UserError(
      `--max-model-len ${maxModelLength} is more than the model's ${summary.maxPositions} positions. Lower it, or extend the model's config with --hf-overrides.`,
    );
  }
  const sequences = options.maxSequences ?? defaults.sequences;
  const limits = stepLimits({
    tokens: options.maxStepTokens ?? Math.max(defaults.tokens, sequences),
    sequences,
    vocabularySize: summary.vocabularySize,
    maxModelLength,
    blockSize,
  });
  const { expertParallel, deterministic } = options;
  return { source, dtype, quantize, kvCache, blockSize, maxModelLength, limits, eager, expertParallel, deterministic };
}

/** What each rank needs to join the others, and what to do once all have. */
async function formGroup(
  ranks: RankGroup,
  { kind, cards }: Placement,
): Promise<{ groups: Partial<DeviceOptions>[]; joined?(): void }> {
  const { size } = ranks;
  if (size === 1) return { groups: [] };
  if (kind === "cpu") {
    const state = new Uint8Array(new SharedArrayBuffer(loadAddon().groupStateBytes));
    return { groups: Array.from({ length: size }, (_, rank) => ({ groups: { tensor: { rank, size, state } } })) };
  }
  const nccl = await setUpNccl(cards);
  const ncclId = await ranks.call(0, "createNcclId", nccl.ranks[0].ncclLibrary);
  return {
    groups: nccl.ranks.map((own, rank) => ({ groups: { tensor: { rank, size, ncclId } }, ...own })),
    joined: nccl.removeCopies,
  };
}

async function loadRanks(
  ranks: RankGroup,
  devices: DeviceOptions[],
  plan: ModelPlan,
  logger: Logger,
): Promise<LoadReport[]> {
  const loads = ranks.each((rank) => ranks.call(rank, "load", devices[rank], plan));
  const progress = startProgress(logger, "Loading weights", { total: 1, unit: "fraction" });
  const fractions = devices.map(() => 0);
  ranks.once("fault", progress.stop).on("progress", (rank, fraction) => {
    fractions[rank] = fraction;
    progress.update(Math.min(...fractions));
  });
  const reports = await loads;
  ranks.off("fault", progress.stop);
  progress.stop();
  for (const note of new Set(reports.flatMap((report) => report.notes))) logger.info(note);
  return reports;
}

function sizeCaches(
  options: EngineOptions,
  { kind, cards }: Placement,
  plan: ModelPlan,
  reports: LoadReport[],
): { blocks: number; states: number; remedy: string } {
  const available = availableMemoryBytes();
  const countFitting = (entry: "blockBytes" | "stateBytes"): number => {
    if (reports.every((report) => report[entry] === 0)) return Infinity;
    const ranks = reports.map((report) => ({ ...report, blockBytes: report[entry] }));
    return kind === "cuda"
      ? blocksOnCards(ranks, cards, options.gpuMemoryUtilization)
      : blocksOnHost(ranks, available, Infinity);
  };
  const contextBlocks = Math.ceil(plan.maxModelLength / plan.blockSize);
  const { blocks, states } = splitMemory({
    fit: { blocks: countFitting("blockBytes"), states: countFitting("stateBytes") },
    neededBlocks: options.blockCount ?? (options.maxModelLength === undefined ? 0 : contextBlocks),
    sequences: plan.limits.sequences,
  });
  if (options.blockCount) return { blocks: options.blockCount, states, remedy: "Raise --num-gpu-blocks-override" };
  if (kind === "cuda") {
    const remedy = "Make room with --gpu-memory-utilization, --tensor-parallel-size or --kv-cache-dtype fp8";
    return { blocks, states, remedy };
  }
  return {
    blocks: Math.min(blocks, plan.limits.sequences * contextBlocks),
    states,
    remedy: "Give the cache more than its quarter of the available memory with --num-gpu-blocks-override",
  };
}

async function launch(ranks: RankGroup, options: EngineOptions): Promise<Engine> {
  const { logger, blockSize, prefixCaching, kernels } = options;
  const placing = placeRanks(options, () => ranks.call(0, "probeCuda"));
  const [placement, model] = await Promise.all([placing, options.model]);
  const { kind, cards, defaults } = placement;
  logger.info(`Using ${kind === "cuda" ? "CUDA" : "the CPU"}: ${placement.reason}`);

  const plan = planModel(options, model, placement);
  const { limits } = plan;
  const { groups, joined } = await formGroup(ranks, placement);
  const threads = options.threads ?? Math.max(1, Math.floor(availableCores() / ranks.size));
  const devices = Array.from({ length: ranks.size }, (_, rank): DeviceOptions => {
    return {
      kind,
      limits,
      kernels,
      deterministic: plan.deterministic,
      ...groups[rank],
      ...(kind === "cuda" ? { index: cards[rank] } : { threads }),
    };
  });
  const loading = loadRanks(ranks, devices, plan, logger);
  options.onLoading();
  const reports = await loading;
  joined?.();
  const { name, kernels: chosenKernels } = reports[0].traits;
  const weightBytes = reports.reduce((sum, report) => sum + report.weightBytes, 0);
  logger.info(
    { checkpoint: model.summary.format, ranks: ranks.size, kernels: chosenKernels, threads: devices[0].threads },
    `Loaded ${model.summary.architecture} on ${name}, reading ${formatBytes(weightBytes)} of weights a step`,
  );

  const { states: stateCount, ...cache } = sizeCaches(options, placement, plan, reports);
  const { blockCount, maxModelLength } = fitContext({
    ...cache,
    blockSize,
    context: plan.maxModelLength,
    explicit: options.maxModelLength !== undefined,
  });
  if (maxModelLength < plan.maxModelLength) {
    logger.warn(
      `The context is cut from the model's ${plan.maxModelLength} tokens to the ${maxModelLength} that the KV cache holds`,
    );
  }
  // No step runs until every rank is ready: an allocation during a collective deadlocks ranks that share a card.
  const memories = await ranks.each((rank) => ranks.call(rank, "prepare", blockCount, stateCount));
  logger.info(
    { maxModelLength, maxSequences: limits.sequences, maxStepTokens: limits.tokens },
    `The KV cache holds ${blockCount * blockSize} tokens, in ${formatBytes(blockCount * reports[0].blockBytes)} on rank 0`,
  );
  if (stateCount > 0) {
    logger.info(
      `Recurrent state has ${stateCount} slots, in ${formatBytes(stateCount * reports[0].stateBytes)} on rank 0`,
    );
  }

  const { port1: port, port2 } = new MessageChannel();
  const steps = createStepRing(limits);
  const stepsInFlight = kind === "cuda" ? 2 : 1;
  ranks.call(0, "lead", { steps, stepsInFlight, limits, blockCount, blockSize, stateCount, prefixCaching }, port2);
  for (let rank = 1; rank < ranks.size; rank++) ranks.call(rank, "follow", steps);
  const info = {
    vocabularySize: model.summary.vocabularySize,
    maxModelLength,
    maxSequences: limits.sequences,
    blockSize,
    blockCount,
    stateCount,
    mostDrafts: 0,
    prefixCaching,
    ranks: memories.map(({ freeBytes, totalBytes }, rank) => ({
      device: reports[rank].traits.name,
      usedMemoryBytes: totalBytes - freeBytes,
      totalMemoryBytes: totalBytes,
    })),
  };
  const stepTimeoutSeconds = options.stepTimeoutSeconds ?? defaults.stepTimeoutSeconds;
  return new RankedEngine({ info, ranks, port, stepTimeoutSeconds, logger });
}

/** Starts the ranks, loads the model on each, sizes the KV cache, and resolves once steps can run. */
export async function startEngine(options: EngineOptions): Promise<Engine> {
  const ranks = new RankGroup(options.ranks);
  const faulted = async (): Promise<never> => {
    const [rank, { message, stack }] = await once(ranks, "fault");
    if (stack) options.logger.debug({ rank, stack }, "Where the rank failed");
    const advice = /out of memory/i.test(message) ? `. ${MEMORY_ADVICE}` : "";
    throw new UserError(stack ? `Rank ${rank} could not start: ${message}${advice}` : message);
  };
  try {
    return await Promise.race([launch(ranks, options), faulted()]);
  } catch (error) {
    await ranks.close();
    throw error;
  }
}
