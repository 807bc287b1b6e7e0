import { UserError } from "../errors.js";
import type { CacheSize, Footprint } from "../model/api.js";
import { type CudaProbe, loadAddon } from "../program/addon.js";
import { ensureAddonBuilt } from "../program/installed-addon.js";
import { formatBytes } from "../progress.js";
import { GRAPH_BYTES } from "../ranks/cache-size.js";
import { estimateStart } from "../ranks/estimate.js";
import { availableMemoryBytes } from "../ranks/host.js";
import { placeRanks } from "../ranks/placement.js";
import { nodeOfRank } from "../ranks/topology.js";
import { engineSettings } from "./engine-flags.js";
import { findModel, holdsWeights } from "./find-model.js";
import type { InspectFlags } from "./inspect-flags.js";

/** The driver's context and the loaded kernels, as measured on an H100. */
const CONTEXT_BYTES = 600e6;
/** An allowance for its buffers, which depend on how the cards are linked. */
const NCCL_BYTES = 500e6;

interface RankPlan {
  rank: number;
  node: number;
  /** The first and the last. */
  layers: [number, number];
  weightBytes: number;
  /** Activations and the token history. */
  workingBytes: number;
  /** Keys, values and recurrent state. */
  cacheBytes: number;
  runtimeBytes: number;
}

function planRank(footprint: Footprint, size?: CacheSize): Omit<RankPlan, "rank" | "node" | "runtimeBytes"> {
  const { layers, residentBytes, workingBytes, positionBytes, blockBytes, stateBytes } = footprint;
  return {
    layers: [layers.start, layers.end - 1],
    weightBytes: residentBytes,
    workingBytes: workingBytes + positionBytes * (size?.maxModelLength ?? 0),
    cacheBytes: size ? blockBytes * size.blockCount + stateBytes * size.stateCount : 0,
  };
}

function tabulate(ranks: readonly RankPlan[]): string[] {
  const rows = ranks.map(({ rank, node, layers, ...parts }) => {
    const bytes = [parts.weightBytes, parts.workingBytes, parts.cacheBytes, parts.runtimeBytes];
    const sizes = [...bytes, bytes.reduce((sum, part) => sum + part)].map((part) => (part ? formatBytes(part) : "-"));
    return [`${rank}`, `${node}`, layers.join("-"), ...sizes];
  });
  const table = [["Rank", "Node", "Layers", "Weights", "Working", "Cache", "Runtime", "Total"], ...rows];
  const widthOf = (column: number): number => Math.max(...table.map((row) => row[column].length));
  return table.map((row) => row.map((cell, column) => cell.padStart(widthOf(column))).join("  "));
}

/** Prints the plan even if the model does not fit, and then fails as `serve` would. */
export async function inspect(flags: InspectFlags): Promise<void> {
  const logger = { info: console.error, warn: console.error };
  const settings = engineSettings(flags);
  const { topology } = settings;
  const model = await findModel(flags, logger, true);
  const { source, drafter, summary } = model;
  // Stored headers say which modules are quantised. Without them, all that the config's format covers are taken to be.
  for (const each of drafter ? [source, drafter] : [source]) {
    each.dummy = flags.loadFormat === "dummy" || each.folder === undefined || !(await holdsWeights(each.folder));
  }

  const placement = await placeRanks(settings, async (): Promise<CudaProbe> => {
    const count = Math.max(settings.ranks, ...(flags.deviceIds ?? []).map((index) => index + 1));
    if (flags.card) return { cards: Array(count).fill(flags.card) };
    await ensureAddonBuilt(logger);
    return loadAddon().probeCuda();
  });
  const fixedBytes = CONTEXT_BYTES + (topology.tensorRanks * topology.stages > 1 ? NCCL_BYTES : 0);
  const runtimeBytesOf = ({ scratchBytes }: Footprint): number => fixedBytes + scratchBytes;
  const machine = { placement, hostBytes: availableMemoryBytes(), runtimeBytes: runtimeBytesOf };
  const nodes = [...Array(topology.nodes).keys()];
  const { plan, footprints, fit } = await estimateStart(settings, model, machine, nodes);
  let size: CacheSize | undefined;
  let refusal: UserError | undefined;
  try {
    size = fit();
  } catch (error) {
    if (!(error instanceof UserError)) throw error;
    refusal = error;
  }

  const card = placement.kind === "cuda" ? placement.specs[placement.cards[0]] : undefined;
  const report = {
    architecture: summary.architecture,
    format: summary.format,
    notes: [...new Set([...footprints.values()].flatMap(({ notes }) => notes))],
    quantizedAtLoad: plan.quantize,
    cacheType: plan.kvCache === "fp8" ? "fp8" : plan.dtype,
    device: card?.name ?? "CPU",
    deviceBytes: card?.memoryBytes ?? machine.hostBytes,
    maxPositions: summary.maxPositions,
    maxModelLength: size?.maxModelLength ?? 0,
    cacheTokens: (size?.blockCount ?? 0) * plan.blockSize,
    ranks: [...footprints].map(([rank, footprint]): RankPlan => {
      const runtimeBytes = card ? runtimeBytesOf(footprint) + GRAPH_BYTES : 0;
      return { rank, node: nodeOfRank(topology, rank), ...planRank(footprint, size), runtimeBytes };
    }),
  };
  const experts = plan.expertParallel ? ", experts divided" : "";
  const lines = [
    `Architecture  ${report.architecture}`,
    `Weights       ${report.format}${plan.quantize ? ", with --quantization fp8" : ""}`,
    ...report.notes.map((note) => `              ${note}`),
    `Device        ${report.device}, ${formatBytes(report.deviceBytes)}${card ? "" : " available"}`,
    `Ranks         tensor ${topology.tensorRanks} x pipeline ${topology.stages}${experts}`,
    `KV cache      ${report.cacheTokens} tokens in ${report.cacheType}`,
    `Context       ${report.maxModelLength} of the model's ${report.maxPositions} tokens`,
    "",
    ...tabulate(report.ranks),
  ];
  console.log(flags.json ? JSON.stringify(report, undefined, 2) : lines.join("\n"));
  if (refusal) throw refusal;
}
