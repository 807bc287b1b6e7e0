import { Piscina } from "piscina";
import { UserError } from "../errors.js";
import type { CacheSize, Footprint, ModelPlan } from "../model/api.js";
import { findRoom, type Room, sizeCaches } from "./cache-size.js";
import { requireFit } from "./fit.js";
import { availableCores } from "./host.js";
import type { MeasureTask } from "./measure-worker.js";
import type { Placement } from "./placement.js";
import { type EngineSettings, type Model, planModel } from "./settings.js";
import { placeOfRank, ranksOfNode, type Topology } from "./topology.js";

/** Each holds the description of a whole checkpoint. */
const MOST_THREADS = 8;

export interface Machine {
  placement: Placement;
  /** CPU: the memory that is available before loading. */
  hostBytes: number;
  /** CUDA: what the driver, NCCL and the kernels' scratch take for a rank. */
  runtimeBytes(rank: Footprint): number;
}

export interface Estimate {
  plan: ModelPlan;
  /** By rank. */
  footprints: Map<number, Footprint>;
  /** Throws what the start would. */
  fit(): CacheSize;
}

function estimateRoom(settings: EngineSettings, machine: Machine, plan: ModelPlan, ranks: Footprint[]): Room[] {
  const { placement, hostBytes, runtimeBytes } = machine;
  const { kind, cards, specs } = placement;
  const loadedBytes = (rank: Footprint): number =>
    rank.residentBytes + rank.workingBytes + (kind === "cuda" ? runtimeBytes(rank) : 0);
  const memories = ranks.map((footprint, index) => {
    const { name, memoryBytes: totalBytes } =
      kind === "cuda" ? specs[cards[index]] : { name: "this machine", memoryBytes: hostBytes };
    const tenants = ranks.filter((_, other) => cards[other] === cards[index]);
    const neededBytes = tenants.reduce((sum, tenant) => sum + loadedBytes(tenant), 0);
    const memoryBefore = { totalBytes, freeBytes: totalBytes };
    requireFit(neededBytes, {
      name,
      ...memoryBefore,
      utilization: kind === "cuda" ? settings.gpuMemoryUtilization : 1,
    });
    return { ...footprint, memoryBefore, memoryAfter: { totalBytes, freeBytes: totalBytes - neededBytes } };
  });
  return findRoom(settings, placement, plan, memories, memories[0].memoryAfter.freeBytes);
}

async function measureRanks(plan: ModelPlan, topology: Topology, ranks: number[]): Promise<Map<number, Footprint>> {
  const filename = new URL("../../dist/ranks/measure-worker.js", import.meta.url).href;
  const threads = Math.min(ranks.length, availableCores(), MOST_THREADS);
  const pool = new Piscina<MeasureTask, Footprint | string>({ filename, minThreads: threads, maxThreads: threads });
  const measure = async (rank: number): Promise<[number, Footprint]> => {
    const outcome = await pool.run({ plan, ...placeOfRank(topology, rank) });
    if (typeof outcome === "string") throw new UserError(outcome);
    return [rank, outcome];
  };
  return new Map(await Promise.all(ranks.map(measure)).finally(() => pool.destroy()));
}

/** Goes through the start on the given nodes, each taken to be like `machine`, with no device and no weights. */
export async function estimateStart(
  settings: EngineSettings,
  model: Model,
  machine: Machine,
  nodes: readonly number[],
): Promise<Estimate> {
  const plan = planModel(settings, model, machine.placement);
  const ranksByNode = nodes.map((node) => ranksOfNode(settings.topology, node));
  const footprints = await measureRanks(plan, settings.topology, ranksByNode.flat());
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
