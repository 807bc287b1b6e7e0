import { NO_STATE } from "../program/step-layout.js";

/**
 * The slots of recurrent state, with reference counts. A snapshot is a slot that holds the state at the end of a
 * cached KV block. One that nobody holds counts as free: superseded ones are evicted first, then the least recently used.
 */
export class StatePool {
  private readonly references: Int32Array;
  private readonly empty: number[];
  private readonly slotAfterBlock = new Map<number, number>();
  private readonly blockOfSlot = new Map<number, number>();
  /** The snapshots that nobody holds, oldest first. */
  private readonly idle = new Set<number>();
  private readonly superseded = new Set<number>();

  constructor(readonly slotCount: number) {
    this.references = new Int32Array(slotCount);
    this.empty = [...Array(slotCount).keys()].reverse();
  }

  get freeSlots(): number {
    return this.empty.length + this.idle.size + this.superseded.size;
  }

  /** The block's snapshot, or NO_STATE. It takes no reference. */
  snapshotAfter(block: number): number {
    return this.slotAfterBlock.get(block) ?? NO_STATE;
  }

  /** There must be a free slot. */
  allocate(): number {
    if (this.empty.length === 0) {
      const [oldest] = this.superseded.size > 0 ? this.superseded : this.idle;
      this.forget(this.blockOfSlot.get(oldest) as number);
    }
    const slot = this.empty.pop() as number;
    this.references[slot] = 1;
    return slot;
  }

  retain(slot: number): void {
    if (slot !== NO_STATE && this.references[slot]++ === 0) this.unlist(slot);
  }

  release(slot: number): void {
    if (slot === NO_STATE || --this.references[slot] > 0) return;
    if (this.blockOfSlot.has(slot)) this.idle.add(slot);
    else this.empty.push(slot);
  }

  /** Makes a held slot, which nothing will write again, the block's snapshot unless it has one. */
  publish(slot: number, block: number): void {
    if (this.slotAfterBlock.has(block)) return;
    this.slotAfterBlock.set(block, slot);
    this.blockOfSlot.set(slot, block);
  }

  /** Says that a later snapshot is likelier to be wanted than the block's. */
  supersede(block: number): void {
    const slot = this.snapshotAfter(block);
    if (this.idle.delete(slot)) this.superseded.add(slot);
  }

  /** Drops the block's snapshot, if it has one. */
  forget(block: number): void {
    const slot = this.snapshotAfter(block);
    if (slot === NO_STATE) return;
    this.slotAfterBlock.delete(block);
    this.blockOfSlot.delete(slot);
    if (this.unlist(slot)) this.empty.push(slot);
  }

  private unlist(slot: number): boolean {
    return this.idle.delete(slot) || this.superseded.delete(slot);
  }
}
