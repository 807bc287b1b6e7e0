import { NO_STATE } from "../program/step-layout.js";
import type { Chunk } from "./batch.js";
import { BlockPool } from "./block-pool.js";
import { Recurrence, type RecurrenceContext } from "./recurrence.js";
import type { Sequence } from "./sequence.js";
import { StatePool } from "./state-pool.js";

export interface CacheOptions {
  /** Enough for the longest sequence, so the oldest one can always go on. */
  blockCount: number;
  blockSize: number;
  /** Slots of recurrent state: 0 for a model that has none, and otherwise at least LEAST_STATES. */
  stateCount: number;
  prefixCaching: boolean;
}

/** What the cache holds of a sequence that is about to run. */
export interface Match {
  blocks: number[];
  /** How many of them it can start after: all, or with recurrent state, up to the last that has a snapshot. */
  hitCount: number;
}

/** A sequence waits for another to compute a prefix that they share, rather than repeat this many tokens of it. */
const WORTH_WAITING_TOKENS = 64;

/** What sequences hold on the device, and leave there for later ones: KV blocks and recurrent states. */
export class Caches {
  readonly blocks: BlockPool;
  private readonly states: StatePool;
  private readonly recurrences: RecurrenceContext;

  /** `draftsNeedState` is for a drafter with recurrent state. */
  constructor(
    private readonly options: CacheOptions,
    draftsNeedState: boolean,
  ) {
    const { blockCount, blockSize, stateCount, prefixCaching } = options;
    this.states = new StatePool(stateCount);
    this.blocks = new BlockPool(blockCount, blockSize, (block) => this.states.forget(block));
    this.recurrences = {
      pool: this.states,
      blockSize,
      snapshots: prefixCaching,
      scratch: draftsNeedState,
      retired: [],
    };
  }

  get usedStates(): number {
    return this.options.stateCount - this.states.freeSlots;
  }

  match(sequence: Sequence): Match {
    const blocks = this.options.prefixCaching ? this.blocks.match(sequence, sequence.reusableLength) : [];
    const resumable = (block: number): boolean => this.states.snapshotAfter(block) !== NO_STATE;
    return { blocks, hitCount: this.options.stateCount > 0 ? blocks.findLastIndex(resumable) + 1 : blocks.length };
  }

  /** Whether a running sequence is about to cache a good part of what follows the hits. */
  isBeingComputed(sequence: Sequence, { blocks, hitCount }: Match, running: readonly Sequence[]): boolean {
    const { blockSize, prefixCaching } = this.options;
    const last = blocks.at(-1);
    if (hitCount < blocks.length && running.some((other) => other.recurrence?.branchBlock === last)) return true;
    const start = blocks.length * blockSize;
    const end = start + Math.max(WORTH_WAITING_TOKENS, blockSize);
    if (!prefixCaching || end > sequence.reusableLength) return false;
    const wanted = sequence.tokens.subarray(start, end);
    const computes = (other: Sequence): boolean =>
      other.cachedBlocks === blocks.length &&
      other.known >= end &&
      (start === 0
        ? other.request.cacheSalt === sequence.request.cacheSalt
        : other.blocks[blocks.length - 1] === last) &&
      wanted.every((token, i) => token === other.tokens[start + i]);
    return running.findLast(computes) !== undefined;
  }

  /** Room for all its known tokens, and `spareBlocks` more for others to grow: an early preemption wastes a prefill. */
  hasRoom(sequence: Sequence, { blocks, hitCount }: Match, spareBlocks: number): boolean {
    const shared = blocks.filter((block, index) => index < hitCount && this.blocks.isHeld(block)).length;
    if (Math.ceil(sequence.known / this.options.blockSize) - shared + spareBlocks > this.blocks.freeBlocks)
      return false;
    return this.options.stateCount === 0 || Recurrence.hasRoom(this.states, sequence);
  }

  acquire(sequence: Sequence, { blocks, hitCount }: Match): void {
    if (this.options.stateCount > 0) sequence.recurrence = new Recurrence(this.recurrences, sequence, blocks, hitCount);
    sequence.blocks = blocks.slice(0, hitCount);
    sequence.cachedBlocks = hitCount;
    for (const block of sequence.blocks) this.blocks.retain(block);
    this.grow(sequence, Math.ceil(sequence.known / this.options.blockSize));
  }

  /** There must be enough free blocks. */
  grow(sequence: Sequence, blockCount: number): void {
    while (sequence.blocks.length < blockCount) sequence.blocks.push(this.blocks.allocate());
  }

  /** How many drafts after a one-row chunk there is memory for, with `spareBlocks` left for others to grow. */
  draftRoom({ sequence, position }: Chunk, spareBlocks: number): number {
    const blockCount = sequence.blocks.length + Math.max(0, this.blocks.freeBlocks - spareBlocks);
    return Math.min(blockCount * this.options.blockSize - position - 1, sequence.recurrence?.draftRoom ?? Infinity);
  }

  /** Frees the states that the step just scheduled was the last to read. Within it, another could have written them. */
  endStep(): void {
    for (const slot of this.recurrences.retired.splice(0)) this.states.release(slot);
  }

  /** Caches what a completed chunk leaves of the first `settled` positions. */
  publish(chunk: Chunk, settled: number): void {
    const { sequence, states } = chunk;
    while (this.options.prefixCaching && (sequence.cachedBlocks + 1) * this.options.blockSize <= settled) {
      this.blocks.publish(sequence, sequence.blocks, sequence.cachedBlocks++);
    }
    if (states) sequence.recurrence?.publish(chunk, states, settled);
  }

  /** For every chunk that completes, void or not. */
  releaseChunk({ states }: Chunk): void {
    if (states?.snapshotAt) for (const slot of states.saved) this.states.release(slot);
  }

  /** Steps run in order, so whoever gets a block or a state next writes it after the steps in flight are done. */
  release(sequence: Sequence): void {
    this.blocks.release(sequence.blocks);
    sequence.recurrence?.release();
    sequence.recurrence = undefined;
    sequence.blocks = [];
    sequence.cachedBlocks = 0;
  }
}
