import { NO_STATE } from "../program/step-layout.js";
import type { Chunk } from "./batch.js";
import { NO_BLOCK } from "./prefix-index.js";
import type { Sequence } from "./sequence.js";
import type { StatePool } from "./state-pool.js";

/** The slots that one chunk reads and writes, as step-layout.ts describes them. */
export interface ChunkStates {
  /** The last is the one to start from if no pending draft was rejected. */
  starts: readonly number[];
  saved: readonly number[];
  scratch: number;
  /** The position that wants a snapshot, if the chunk may reach it, or 0. The chunk then holds its saved slots. */
  snapshotAt: number;
}

/** The most tokens that a prefix hit gives up for want of a snapshot, where blocks are no longer. */
const SNAPSHOT_SPACING = 64;
/** Drafts leave this much of the pool alone. A chunk that may reach a snapshot takes its slots twice over. */
const SNAPSHOT_SHARE = 2 / 3;

/** Enough for any one sequence: see `hasRoom`. */
export const LEAST_STATES = 3;

/** One to write in place. A draw under a mask may be called off, so the state before it must survive as well. */
function leastSlots(sequence: Sequence): number {
  return sequence.masks ? 2 : 1;
}

/** What the sequences' recurrences have in common. */
export interface RecurrenceContext {
  pool: StatePool;
  blockSize: number;
  snapshots: boolean;
  /** Whether drafting needs a slot of its own. */
  scratch: boolean;
  /** Slots that the step being scheduled may still read. They are released once it has been. */
  retired: number[];
}

/**
 * One running sequence's recurrent state. It always owns the slots that it cannot do without, so a full pool
 * costs it only snapshots and drafts. A snapshot is no copy: the sequence leaves a slot behind, and writes another.
 */
export class Recurrence {
  /** The last cached block that matched, while a snapshot is on its way to it. */
  branchBlock = NO_BLOCK;
  /** Slots that only this sequence may write. */
  private readonly owned: number[] = [];
  /** The states after each of its last computed rows. */
  private trail: number[];
  private readonly spacing: number;
  /** Where the prompt left the cached ones, if no snapshot is near. A prefix that two prompts share is worth one. */
  private readonly branch: number = 0;
  /** The earliest snapshot that covers the prompt's end, since a next turn may spell that end differently. */
  private readonly tail: number;
  private due: number;
  private replyBlock = NO_BLOCK;

  /** Starts after the first `hitCount` of the matched blocks. `hasRoom` must hold. */
  constructor(
    private readonly context: RecurrenceContext,
    private readonly sequence: Sequence,
    matched: readonly number[],
    hitCount: number,
  ) {
    const { pool, blockSize } = context;
    this.trail = [hitCount > 0 ? pool.snapshotAfter(matched[hitCount - 1]) : NO_STATE];
    pool.retain(this.trail[0]);
    this.resize(leastSlots(sequence));
    this.spacing = Math.max(SNAPSHOT_SPACING, blockSize);
    if ((matched.length - hitCount + 1) * blockSize - 1 > SNAPSHOT_SPACING && matched.length > hitCount) {
      this.branch = matched.length * blockSize;
      this.branchBlock = matched[matched.length - 1];
    }
    this.tail = Math.ceil((sequence.known - this.spacing) / blockSize) * blockSize;
    this.due = this.snapshotAfter(hitCount * blockSize);
  }

  /** Whether the pool has slots for the sequence, beside the snapshot that it may start from. */
  static hasRoom(pool: StatePool, sequence: Sequence): boolean {
    return pool.freeSlots > leastSlots(sequence);
  }

  /** How many drafts there are slots for. */
  get draftRoom(): number {
    const { pool, scratch } = this.context;
    const spare = pool.freeSlots - Math.ceil(SNAPSHOT_SHARE * pool.slotCount) - (scratch ? 1 : 0);
    return pool.freeSlots === 0 ? 0 : this.owned.length + spare - 1;
  }

  /** Where a chunk from `position` must end, since only its last rows' states can be saved. */
  endFrom(position: number): number {
    while (this.due <= position) this.due = this.snapshotAfter(this.due);
    return this.context.pool.freeSlots > 0 ? this.due : Infinity;
  }

  assign({ position, rows, drafts, pendingDrafts, masks }: Chunk): ChunkStates {
    const { pool, retired } = this.context;
    const starts = this.trail.slice(-1 - pendingDrafts);
    const scratch = drafts > 0 && this.context.scratch ? pool.allocate() : NO_STATE;
    this.resize(Math.max(drafts + 1, leastSlots(this.sequence)));
    const keepsStart = masks !== undefined && rows === 1;
    const writable = keepsStart ? this.owned.filter((slot) => slot !== starts[0]) : this.owned;
    const saved = writable.slice(0, masks ? Math.min(rows, 2) : drafts + 1);

    retired.push(scratch, ...this.trail);
    this.trail = keepsStart ? [starts[0], ...saved] : [...saved];
    for (const slot of this.trail) pool.retain(slot);

    const due = this.endFrom(position - pendingDrafts);
    const reaches = due <= position + rows && due > position - pendingDrafts + rows - saved.length;
    if (!reaches || pool.freeSlots < saved.length) return { starts, saved, scratch, snapshotAt: 0 };
    for (const slot of saved) this.owned[this.owned.indexOf(slot)] = pool.allocate();
    return { starts, saved, scratch, snapshotAt: due };
  }

  /** Forgets the last rows of the newest chunk. */
  rewind(rows: number): void {
    for (const slot of this.trail.splice(this.trail.length - rows)) this.context.pool.release(slot);
  }

  /** Once the blocks up to `settled` are cached, caches the snapshot if the chunk did pass its position. */
  publish({ position, rows }: Chunk, { saved, snapshotAt }: ChunkStates, settled: number): void {
    const { pool, blockSize } = this.context;
    if (settled >= this.branch) this.branchBlock = NO_BLOCK;
    if (snapshotAt <= position || snapshotAt > settled) return;
    const block = this.sequence.blocks[snapshotAt / blockSize - 1];
    pool.publish(saved[saved.length - 1 - (position + rows - snapshotAt)], block);
    if (snapshotAt < this.sequence.promptLength) return;
    pool.supersede(this.replyBlock);
    this.replyBlock = block;
  }

  release(): void {
    for (const slot of [...this.owned, ...this.trail]) this.context.pool.release(slot);
  }

  private snapshotAfter(position: number): number {
    if (!this.context.snapshots) return Infinity;
    const regular = Math.max(position + this.spacing, this.tail);
    return position < this.branch ? this.branch : regular;
  }

  private resize(count: number): void {
    const { pool } = this.context;
    while (this.owned.length < count) this.owned.push(pool.allocate());
    while (this.owned.length > count) pool.release(this.owned.pop() as number);
  }
}
