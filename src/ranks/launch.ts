/** The start-up that every node goes through, in step with the others. */

import type { Logger } from "pino";
import type { RankInfo } from "../engine/api.js";
import type { CacheSize, ModelPlan } from "../model/api.js";
import { fingerprintWeights } from "../model/fingerprint.js";
import { weightBytesRead } from "../program/weight-traffic.js";
import { formatBytes, startProgress } from "../progress.js";
import { findRoom, sizeCaches } from "./cache-size.js";
import { formGroups } from "./groups.js";
import { availableCores, availableMemoryBytes } from "./host.js";
import { requireAgreement } from "./nodes/agreement.js";
import type { Nodes } from "./nodes/nodes.js";
import type { NodeSettings } from "./nodes/protocol.js";
import { type Placement, placeRanks } from "./placement.js";
import type { LoadReport } from "./rank.js";
import type { RankWorkers } from "./rank-workers.js";
import { type EngineSettings, type Model, planModel } from "./settings.js";
import { createStepRing } from "./step-channel.js";

export interface EngineOptions extends EngineSettings {
  /** The ranks start, and CUDA initialises, while this is still being found. */
  model: Promise<Model>;
  /** Called when the ranks have their orders. From then on, blocking this thread does not hold up the loading. */
  onLoading?(): void;
  logger: Logger;
  version: string;
  /** Absent for a single node. */
  rendezvous?: NodeSettings;
}

/** All that is left is for rank 0 to schedule steps. */
export interface Launched {
  placement: Placement;
  model: Model;
  plan: ModelPlan;
  size: CacheSize;
  stepsInFlight: number;
  steps: Int32Array[];
  /** Of all nodes. */
  rankInfos: RankInfo[];
}

async function loadWeights(
  ranks: RankWorkers,
  plan: ModelPlan,
  { logger, gpuMemoryUtilization }: EngineOptions,
): Promise<LoadReport[]> {
  const loads = ranks.each((index) => ranks.call(index, "load", plan, gpuMemoryUtilization));
  const progress = startProgress(logger, "Loading weights", { total: 1, unit: "fraction" });
  const fractions = new Map(ranks.members.map((rank) => [rank, 0]));
  ranks.once("fault", progress.stop).on("progress", (rank, fraction) => {
    progress.update(Math.min(...fractions.set(rank, fraction).values()));
  });
  const reports = await loads;
  ranks.off("fault", progress.stop);
  progress.stop();
  for (const note of new Set(reports.flatMap((report) => report.notes))) logger.info(note);
  return reports;
}

export async function launch(ranks: RankWorkers, options: EngineOptions, nodes?: Nodes): Promise<Launched> {
  const { logger, topology, version, kernels } = options;
  const share = async <T>(value: T): Promise<T[]> => (nodes ? nodes.share(value) : [value]);
  const placing = placeRanks(options, () => ranks.call(0, "probeCuda"));
  const [placement, model] = await Promise.all([placing, options.model]);
  const { kind, cards } = placement;
  logger.info(`Using ${kind === "cuda" ? "CUDA" : "the CPU"}: ${placement.reason}`);

  const plan = planModel(options, model, placement);
  const { limits, deterministic, blockSize } = plan;
  if (nodes) {
    const weights = await fingerprintWeights(plan.source);
    const drafterWeights = plan.drafter && (await fingerprintWeights(plan.drafter));
    const settings = { version, ...topology, device: kind, blockCount: options.blockCount, ...plan };
    requireAgreement(await nodes.share({ ...settings, weights, drafterWeights }));
  }

  const membership = await formGroups(ranks, topology, placement, nodes);
  const threads = kind === "cpu" ? (options.threads ?? Math.max(1, Math.floor(availableCores() / options.ranks))) : 1;
  const device = { kind, limits, kernels, deterministic, threads };
  const opening = ranks.each((index) =>
    ranks.call(index, "open", { ...device, index: cards[index], ...membership.ranks[index] }),
  );
  if (options.ranks > 1) await opening;
  const loading = loadWeights(ranks, plan, options);
  options.onLoading?.();
  const reports = await loading;
  membership.joined?.();
  const { traits } = reports[0];
  const weightBytes = reports.reduce((sum, report) => sum + weightBytesRead(report.weightTraffic, 1), 0);
  logger.info(
    {
      checkpoint: model.summary.format,
      ranks: options.ranks,
      kernels: traits.kernels,
      threads: kind === "cpu" ? threads : undefined,
    },
    `Loaded ${model.summary.architecture} on ${traits.name}, reading ${formatBytes(weightBytes)} of weights for one token`,
  );
  // Tensor ranks each draw the token, so their arithmetic must be the same.
  requireAgreement(await share({ kernels: traits.kernels }));

  const rooms = await share(findRoom(options, placement, plan, reports, availableMemoryBytes()));
  // Node 0 hands out the blocks and slots, so its counts hold everywhere.
  const [size] = await share(sizeCaches(options, kind, plan, rooms.flat()));
  const { blockCount, stateCount, maxModelLength } = size;
  if (maxModelLength < plan.maxModelLength) {
    logger.warn(
      `The context is cut from the model's ${plan.maxModelLength} tokens to the ${maxModelLength} that the KV cache holds`,
    );
  }
  // No step runs until every rank is ready: an allocation during a collective deadlocks ranks that share a card.
  const memories = await ranks.each((index) => ranks.call(index, "prepare", size));
  const onFirstRank = (bytes: number): string => `in ${formatBytes(bytes)} on rank ${ranks.members[0]}`;
  logger.info(
    { maxModelLength, maxSequences: limits.sequences, maxStepTokens: limits.tokens },
    `The KV cache holds ${blockCount * blockSize} tokens, ${onFirstRank(blockCount * reports[0].blockBytes)}`,
  );
  if (stateCount > 0) {
    logger.info(`Recurrent state has ${stateCount} slots, ${onFirstRank(stateCount * reports[0].stateBytes)}`);
  }

  // One for each stage, and on CUDA one more, which the host prepares meanwhile.
  const stepsInFlight = topology.stages + (kind === "cuda" ? 1 : 0);
  const steps = createStepRing(limits, stepsInFlight);
  for (const [reader, index] of ranks.followers.entries()) ranks.call(index, "follow", steps, reader);
  if (options.node > 0) nodes?.receiveSteps(ranks.control, steps);
  const infos = memories.map(({ freeBytes, totalBytes }, index) => ({
    device: reports[index].traits.name,
    usedMemoryBytes: totalBytes - freeBytes,
    totalMemoryBytes: totalBytes,
  }));
  return { placement, model, plan, size, stepsInFlight, steps, rankInfos: (await share(infos)).flat() };
}
