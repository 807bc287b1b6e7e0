import { NO_BLOCK, type Prefix, PrefixIndex } from "./prefix-index.js";

/**
 * The KV blocks, with reference counts. A cached block that nobody holds counts as free, and is evicted least
 * recently used first. Steps run in order, so a block may be handed out again while a step that uses it is in flight.
 */
export class BlockPool {
  private readonly index: PrefixIndex;
  private readonly references: Int32Array;
  /** Free and not cached. Reusing the latest first keeps the touched memory small. */
  private readonly empty: number[] = [];
  /** Blocks from this one on have never been used. */
  private firstUnused = 0;
  /** A ring of the free cached blocks, through a sentinel at `blockCount`. The sentinel's `newer` is the oldest. */
  private readonly newer: Int32Array;
  private readonly older: Int32Array;
  private held = 0;

  constructor(
    readonly blockCount: number,
    readonly blockSize: number,
    private readonly onEviction: (block: number) => void,
  ) {
    this.index = new PrefixIndex(blockCount, blockSize);
    this.references = new Int32Array(blockCount);
    this.newer = new Int32Array(blockCount + 1);
    this.older = new Int32Array(blockCount + 1);
    this.newer[blockCount] = this.older[blockCount] = blockCount;
  }

  get usedBlocks(): number {
    return this.held;
  }

  get freeBlocks(): number {
    return this.blockCount - this.held;
  }

  /** The cached blocks that cover the longest run of the first `length` tokens. It takes no reference. */
  match(prefix: Prefix, length: number): number[] {
    const blocks: number[] = [];
    let block = NO_BLOCK;
    while ((blocks.length + 1) * this.blockSize <= length) {
      block = this.index.find(prefix, blocks.length, block);
      if (block === NO_BLOCK) break;
      blocks.push(block);
    }
    return blocks;
  }

  isHeld(block: number): boolean {
    return this.references[block] > 0;
  }

  /** Takes a reference to a cached block. */
  retain(block: number): void {
    if (this.references[block]++ > 0) return;
    this.unlink(block);
    this.held++;
  }

  /** There must be a free block. */
  allocate(): number {
    const block = this.empty.pop() ?? (this.firstUnused < this.blockCount ? this.firstUnused++ : this.evict());
    this.references[block] = 1;
    this.held++;
    return block;
  }

  /** Last block first, so that a block is always evicted before its parent. */
  release(blocks: readonly number[]): void {
    for (let index = blocks.length - 1; index >= 0; index--) this.drop(blocks[index]);
  }

  /**
   * Caches `blocks[index]`, whose predecessors are cached. If an equal block is there already, that one takes its
   * place in `blocks`: whoever holds a cached block thus holds its parent too.
   */
  publish(prefix: Prefix, blocks: number[], index: number): void {
    const parent = index === 0 ? NO_BLOCK : blocks[index - 1];
    const twin = this.index.find(prefix, index, parent);
    if (twin === NO_BLOCK) {
      this.index.add(blocks[index], prefix, index, parent);
      return;
    }
    this.retain(twin);
    this.drop(blocks[index]);
    blocks[index] = twin;
  }

  private drop(block: number): void {
    if (--this.references[block] > 0) return;
    this.held--;
    if (!this.index.has(block)) {
      this.empty.push(block);
      return;
    }
    const newest = this.older[this.blockCount];
    this.older[block] = newest;
    this.newer[block] = this.blockCount;
    this.newer[newest] = this.older[this.blockCount] = block;
  }

  private evict(): number {
    const block = this.newer[this.blockCount];
    this.unlink(block);
    this.index.remove(block);
    this.onEviction(block);
    return block;
  }

  private unlink(block: number): void {
    this.newer[this.older[block]] = this.newer[block];
    this.older[this.newer[block]] = this.older[block];
  }
}
