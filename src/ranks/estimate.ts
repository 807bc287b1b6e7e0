import { UserError } from "../errors.js";
import type { Footprint, ModelPlan } from "../model/api.js";
import { measureModel } from "../model/load.js";
import { formatBytes } from "../progress.js";
import { type CacheSize, findRoom, type Room, sizeCaches } from "./cache-size.js";
import type { Placement } from "./placement.js";
import { type EngineSettings, type Model, planModel } from "./settings.js";
import { placeOfRank, ranksOfNode } from "./topology.js";

/** The largest step needs the most memory with 16-bit activations, which every device can run. */
const TRAITS = { name: "", kernels: "", fp8Activations: false, wideActivationRows: 0, graphs: false };

export interface Machine {
  placement: Placement;
  /** CPU: the memory that is available before loading. */
  hostBytes: number;
  /** CUDA: what the driver, NCCL and the kernels' scratch take on each card. */
  runtimeBytes: number;
}

export interface Estimate {
  plan: ModelPlan;
  /** By rank. */
  footprints: Map<number, Footprint>;
  /** Throws what the start would. */
  fit(): CacheSize;
}

function loadedBytes(footprints: readonly Footprint[]): number {
  return footprints.reduce((sum, { residentBytes, workingBytes }) => sum + residentBytes + workingBytes, 0);
}

function requireRoom(neededBytes: number, bytes: number, device: string): number {
  if (neededBytes <= bytes) return bytes - neededBytes;
  throw new UserError(
    `The model needs ${formatBytes(neededBytes)} on ${device}, which has ${formatBytes(bytes)}. ` +
      "Try --quantization fp8, or more GPUs with --tensor-parallel-size or --pipeline-parallel-size.",
  );
}

function estimateRoom(settings: EngineSettings, machine: Machine, plan: ModelPlan, ranks: Footprint[]): Room[] {
  const { placement, hostBytes, runtimeBytes } = machine;
  const { kind, cards, specs } = placement;
  const memories = ranks.map((footprint, index) => {
    const { name, memoryBytes: totalBytes } =
      kind === "cuda" ? specs[cards[index]] : { name: "this machine", memoryBytes: hostBytes };
    const tenants = ranks.filter((_, other) => cards[other] === cards[index]);
    const freeBytes = requireRoom(loadedBytes(tenants) + (kind === "cuda" ? runtimeBytes : 0), totalBytes, name);
    return {
      ...footprint,
      memoryBefore: { totalBytes, freeBytes: totalBytes },
      memoryAfter: { totalBytes, freeBytes },
    };
  });
  return findRoom(settings, placement, plan, memories, memories[0].memoryAfter.freeBytes);
}

/** Goes through the start on the given nodes, each taken to be like `machine`, with no device and no weights. */
export async function estimateStart(
  settings: EngineSettings,
  model: Model,
  machine: Machine,
  nodes: readonly number[],
): Promise<Estimate> {
  const plan = planModel(settings, model, machine.placement);
  const footprints = new Map<number, Footprint>();
  const ranksByNode = nodes.map((node) => ranksOfNode(settings.topology, node));
  for (const rank of ranksByNode.flat()) {
    const { tensor, pipeline } = placeOfRank(settings.topology, rank);
    footprints.set(rank, await measureModel(TRAITS, plan, tensor, pipeline));
  }
  const roomOf = (ranks: number[]): Room[] =>
    estimateRoom(
      settings,
      machine,
      plan,
      ranks.map((rank) => footprints.get(rank) as Footprint),
    );
  const fit = (): CacheSize => sizeCaches(settings, machine.placement.kind, plan, ranksByNode.flatMap(roomOf));
  return { plan, footprints, fit };
}
