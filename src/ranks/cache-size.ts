import { UserError } from "../errors.js";
import type { LoadReport } from "./rank.js";

type RankMemory = Pick<LoadReport, "blockBytes" | "memoryBefore" | "memoryAfter">;

/** Left on a card for each rank's graphs, which are captured after the cache is allocated. */
const GRAPH_BYTES = 400e6;
/** A card does not say whose memory is in use. Of what was before loading, this much counts as our own context. */
const CONTEXT_BYTES = 2 ** 30;
/** The rest of the host's available memory is left to other programs, and to the page cache. */
const HOST_SHARE = 0.25;
/** Bounds the host's index of the cache, which only a tiny model on a large card would otherwise make huge. */
const MOST_CACHED_TOKENS = 2 ** 25;

function totalBlockBytes(ranks: readonly RankMemory[]): number {
  return ranks.reduce((sum, rank) => sum + rank.blockBytes, 0);
}

/** Every rank holds every block, so the tightest card decides. `cards` gives each rank's card. */
export function blocksOnCards(ranks: readonly RankMemory[], cards: readonly number[], utilization: number): number {
  const blocksOn = (card: number): number => {
    const tenants = ranks.filter((_, rank) => cards[rank] === card);
    const { totalBytes } = tenants[0].memoryAfter;
    const freeBefore = Math.max(...tenants.map((rank) => rank.memoryBefore.freeBytes));
    const free = Math.min(...tenants.map((rank) => rank.memoryAfter.freeBytes));
    const ours = Math.min(totalBytes - freeBefore, CONTEXT_BYTES) + freeBefore - free;
    const bytes = Math.min(utilization * totalBytes - ours, free) - tenants.length * GRAPH_BYTES;
    return Math.floor(bytes / totalBlockBytes(tenants));
  };
  return Math.min(...cards.map(blocksOn));
}

export function blocksOnHost(ranks: readonly RankMemory[], availableBytes: number, usableBlocks: number): number {
  return Math.min(Math.floor((HOST_SHARE * availableBytes) / totalBlockBytes(ranks)), usableBlocks);
}

export interface CacheRequest {
  blocks: number;
  blockSize: number;
  /** The context that the model was loaded for. */
  context: number;
  /** Whether the operator asked for exactly that context. */
  explicit: boolean;
  /** How to get more blocks, as the start of a sentence. */
  remedy: string;
}

/** One sequence of the full context must fit the cache, or it could never finish. */
export function fitContext(request: CacheRequest): { blockCount: number; maxModelLength: number } {
  const { blockSize, context, remedy } = request;
  const blockCount = Math.min(request.blocks, MOST_CACHED_TOKENS / blockSize);
  const tokens = blockCount * blockSize;
  if (tokens < 2) throw new UserError(`No memory is left for the KV cache once the model is loaded. ${remedy}.`);
  if (request.explicit && tokens < context) {
    throw new UserError(
      `--max-model-len ${context} does not fit the KV cache, which holds ${tokens} tokens. ${remedy}, or pass --max-model-len ${tokens} or less.`,
    );
  }
  return { blockCount, maxModelLength: Math.min(context, tokens) };
}
