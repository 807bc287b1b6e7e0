import { splitMemory } from "../engine/memory-split.js";
import { UserError } from "../errors.js";
import type { CacheSize, ModelPlan } from "../model/api.js";
import type { Placement } from "./placement.js";
import type { LoadReport } from "./rank.js";
import type { EngineSettings } from "./settings.js";

/** One of this node's ranks, with its model loaded. */
export type RankMemory = Omit<LoadReport, "traits" | "notes">;
type Context = Pick<ModelPlan, "maxModelLength" | "blockSize">;

/** Left on a card for each rank's graphs, which are captured after the cache is allocated. */
export const GRAPH_BYTES = 400e6;
/** A card does not say whose memory is in use. Of what was before loading, this much counts as our own context. */
const CONTEXT_BYTES = 2 ** 30;
/** The rest of the host's available memory is left to other programs, and to the page cache. */
const HOST_SHARE = 0.25;
/** Bounds the host's index of the cache, which only a tiny model on a large card would otherwise make huge. */
const MOST_CACHED_TOKENS = 2 ** 25;

const REMEDIES = {
  override: "Raise --num-gpu-blocks-override",
  cuda: "Make room with --gpu-memory-utilization, --tensor-parallel-size, --pipeline-parallel-size or --kv-cache-dtype fp8",
  cpu: "Give the cache more than its quarter of the available memory with --num-gpu-blocks-override",
};

/** How many KV blocks, or else slots of recurrent state, there is room for. Absent where no rank has any. */
export interface Room {
  blocks?: number;
  states?: number;
}

function total(ranks: readonly RankMemory[], cost: "blockBytes" | "stateBytes" | "positionBytes"): number {
  return ranks.reduce((sum, rank) => sum + rank[cost], 0);
}

function roomIn(bytes: number, ranks: readonly RankMemory[]): Room {
  const count = (entryBytes: number): number | undefined =>
    entryBytes > 0 ? Math.max(0, Math.floor(bytes / entryBytes)) : undefined;
  return { blocks: count(total(ranks, "blockBytes")), states: count(total(ranks, "stateBytes")) };
}

/** The token history spans the whole context, or as much as the KV cache can hold beside it. */
function historyBytes(bytes: number, ranks: readonly RankMemory[], { maxModelLength, blockSize }: Context): number {
  const positionBytes = total(ranks, "positionBytes");
  const tokenBytes = positionBytes + total(ranks, "blockBytes") / blockSize;
  return positionBytes && positionBytes * Math.min(maxModelLength, bytes / tokenBytes);
}

/** `cards` gives each rank's card. */
export function roomOnCards(
  ranks: readonly RankMemory[],
  cards: readonly number[],
  utilization: number,
  context: Context,
): Room[] {
  return [...new Set(cards)].map((card) => {
    const tenants = ranks.filter((_, rank) => cards[rank] === card);
    const { totalBytes } = tenants[0].memoryAfter;
    const freeBefore = Math.max(...tenants.map((rank) => rank.memoryBefore.freeBytes));
    const free = Math.min(...tenants.map((rank) => rank.memoryAfter.freeBytes));
    const ours = Math.min(totalBytes - freeBefore, CONTEXT_BYTES) + freeBefore - free;
    const bytes = Math.min(utilization * totalBytes - ours, free) - tenants.length * GRAPH_BYTES;
    return roomIn(bytes - historyBytes(bytes, tenants, context), tenants);
  });
}

/** One node's. The host gives the token history a page only when a sequence reaches one, so it is not counted. */
export function findRoom(
  { gpuMemoryUtilization }: Pick<EngineSettings, "gpuMemoryUtilization">,
  { kind, cards }: Pick<Placement, "kind" | "cards">,
  context: Context,
  ranks: readonly RankMemory[],
  hostBytes: number,
): Room[] {
  if (kind === "cuda") return roomOnCards(ranks, cards, gpuMemoryUtilization, context);
  return [roomIn(HOST_SHARE * hostBytes, ranks)];
}

/**
 * Every rank holds its part of every entry, so the tightest room decides. One sequence of the full context must fit
 * the cache, or it could never finish: so the context is cut, unless the operator asked for exactly that.
 */
export function sizeCaches(
  asked: Pick<EngineSettings, "blockCount" | "maxModelLength">,
  kind: Placement["kind"],
  { maxModelLength, blockSize, limits }: Context & Pick<ModelPlan, "limits">,
  rooms: readonly Room[],
): CacheSize {
  const least = (entry: keyof Room): number => Math.min(...rooms.map((room) => room[entry] ?? Infinity));
  const contextBlocks = Math.ceil(maxModelLength / blockSize);
  const { blocks, states } = splitMemory({
    fit: { blocks: least("blocks"), states: least("states") },
    neededBlocks: asked.blockCount ?? (asked.maxModelLength === undefined ? 0 : contextBlocks),
    sequences: limits.sequences,
  });
  const usable = kind === "cpu" ? Math.min(blocks, limits.sequences * contextBlocks) : blocks;
  const blockCount = Math.min(asked.blockCount ?? usable, MOST_CACHED_TOKENS / blockSize);
  const tokens = blockCount * blockSize;
  const remedy = REMEDIES[asked.blockCount ? "override" : kind];
  if (!(tokens >= 2)) throw new UserError(`No memory is left for the KV cache once the model is loaded. ${remedy}.`);
  if (asked.maxModelLength !== undefined && tokens < maxModelLength) {
    throw new UserError(
      `--max-model-len ${maxModelLength} does not fit the KV cache, which holds ${tokens} tokens. ${remedy}, or pass --max-model-len ${tokens} or less.`,
    );
  }
  return { blockCount, stateCount: states, maxModelLength: Math.min(maxModelLength, tokens) };
}
