import { randomInt } from "node:crypto";

/** Block ids start at 0, so this is both "no block" and the parent of a sequence's first block. */
export const NO_BLOCK = -1;

/** Whose blocks are meant: block `index` of a sequence holds tokens [index · blockSize, (index + 1) · blockSize). */
export interface Prefix {
  readonly tokens: Int32Array;
  readonly request: { readonly cacheSalt?: string };
}

function mix(hash: number, word: number): number {
  const product = Math.imul(hash ^ word, 0x9e3779b1);
  return product ^ (product >>> 15);
}

/**
 * Finds a full block by its tokens and the block before it, so the cached blocks form a trie. A hash only picks the
 * bucket; a hit compares parent, salt and tokens. A block must be removed before its parent is.
 */
export class PrefixIndex {
  private readonly seed = randomInt(2 ** 31);
  private readonly buckets: Int32Array;
  private readonly nextInBucket: Int32Array;
  /** NO_BLOCK for a block that is not indexed. */
  private readonly bucketOf: Int32Array;
  private readonly parents: Int32Array;
  private readonly tokens: Int32Array;
  /** Of first blocks only: their descendants inherit it. */
  private readonly salts = new Map<number, string>();

  constructor(
    blockCount: number,
    private readonly blockSize: number,
  ) {
    this.buckets = new Int32Array(blockCount).fill(NO_BLOCK);
    this.nextInBucket = new Int32Array(blockCount);
    this.bucketOf = new Int32Array(blockCount).fill(NO_BLOCK);
    this.parents = new Int32Array(blockCount);
    this.tokens = new Int32Array(blockCount * blockSize);
  }

  has(block: number): boolean {
    return this.bucketOf[block] !== NO_BLOCK;
  }

  find(prefix: Prefix, index: number, parent: number): number {
    let block = this.buckets[this.bucketFor(prefix, index, parent)];
    while (block !== NO_BLOCK && !this.holds(block, prefix, index, parent)) block = this.nextInBucket[block];
    return block;
  }

  add(block: number, prefix: Prefix, index: number, parent: number): void {
    const { blockSize } = this;
    const bucket = this.bucketFor(prefix, index, parent);
    this.bucketOf[block] = bucket;
    this.nextInBucket[block] = this.buckets[bucket];
    this.buckets[bucket] = block;
    this.parents[block] = parent;
    for (let i = 0; i < blockSize; i++) this.tokens[block * blockSize + i] = prefix.tokens[index * blockSize + i];
    if (index === 0 && prefix.request.cacheSalt !== undefined) this.salts.set(block, prefix.request.cacheSalt);
  }

  remove(block: number): void {
    const bucket = this.bucketOf[block];
    let previous = this.buckets[bucket];
    if (previous === block) {
      this.buckets[bucket] = this.nextInBucket[block];
    } else {
      while (this.nextInBucket[previous] !== block) previous = this.nextInBucket[previous];
      this.nextInBucket[previous] = this.nextInBucket[block];
    }
    this.bucketOf[block] = NO_BLOCK;
    if (this.parents[block] === NO_BLOCK) this.salts.delete(block);
  }

  private bucketFor({ tokens, request }: Prefix, index: number, parent: number): number {
    let hash = mix(this.seed, parent);
    const salt = (index === 0 && request.cacheSalt) || "";
    for (let i = 0; i < salt.length; i++) hash = mix(hash, salt.charCodeAt(i));
    for (let i = index * this.blockSize; i < (index + 1) * this.blockSize; i++) hash = mix(hash, tokens[i]);
    return (hash >>> 1) % this.buckets.length;
  }

  private holds(block: number, { tokens, request }: Prefix, index: number, parent: number): boolean {
    const { blockSize } = this;
    if (this.parents[block] !== parent) return false;
    if (index === 0 && this.salts.get(block) !== request.cacheSalt) return false;
    for (let i = 0; i < blockSize; i++) {
      if (this.tokens[block * blockSize + i] !== tokens[index * blockSize + i]) return false;
    }
    return true;
  }
}
