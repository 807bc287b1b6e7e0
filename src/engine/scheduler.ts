import { FAILED_TOKEN, RESULT_WORDS, ResultField, type StepLimits } from "../program/step-layout.js";
import type { GenerationRequest, StepReport } from "./api.js";
import { Batch, type Chunk } from "./batch.js";
import { BlockPool } from "./block-pool.js";
import { type Ending, Entry, Journal } from "./journal.js";
import type { MaskChannel } from "./mask-channel.js";
import { Sequence } from "./sequence.js";

export interface SchedulerOptions {
  limits: StepLimits;
  /** Enough for the longest sequence, so the oldest one can always go on. */
  blockCount: number;
  blockSize: number;
  prefixCaching: boolean;
}

type Counts = Pick<StepReport, "preemptions" | "prefixQueryTokens" | "prefixHitTokens">;
export type SchedulerReport = Counts & Pick<StepReport, "running" | "waiting" | "usedBlocks">;

/** A sequence waits for another to compute a prefix that they share, rather than repeat this many tokens of it. */
const WORTH_WAITING_TOKENS = 64;

function noCounts(): Counts {
  return { preemptions: 0, prefixQueryTokens: 0, prefixHitTokens: 0 };
}

/** Decides each step from counts alone, so it can do so before the previous step's tokens are known. */
export class Scheduler {
  readonly journal = new Journal();
  private readonly pool: BlockPool;
  private readonly sequences = new Map<number, Sequence>();
  /** Oldest first. Only the last can be partway through its prompt, so streams come before it in every step. */
  private readonly running: Sequence[] = [];
  private readonly waiting: Sequence[] = [];
  private readonly awaitingMasks = new Set<Sequence>();
  private readonly freeSlots: number[];
  private counts = noCounts();

  constructor(private readonly options: SchedulerOptions) {
    this.pool = new BlockPool(options.blockCount, options.blockSize);
    this.freeSlots = [...Array(options.limits.sequences).keys()].reverse();
  }

  add(id: number, request: GenerationRequest, submittedAt: number, masks?: MaskChannel): void {
    const sequence = new Sequence(id, request, submittedAt, masks);
    if (request.maxTokens === 0 && !sequence.scoring) {
      this.journal.admitted(id, 0, 0);
      this.journal.ended(id, Entry.reachedLength);
      return;
    }
    this.sequences.set(id, sequence);
    this.waiting.push(sequence);
  }

  abort(id: number): void {
    const sequence = this.sequences.get(id);
    if (!sequence) return;
    this.sequences.delete(id);
    if (sequence.slot < 0) this.waiting.splice(this.waiting.indexOf(sequence), 1);
    else this.release(sequence);
  }

  /** The next step. It has no chunks when nothing can run until a step in flight is complete, or work arrives. */
  schedule(): Batch {
    for (const sequence of this.awaitingMasks) {
      if (sequence.masks?.failed) this.finish(sequence, Entry.maskFailed);
      else if (sequence.masks?.hasMask(sequence.drawn)) this.awaitingMasks.delete(sequence);
    }
    const batch = new Batch(this.options.limits, this.options.blockSize);
    if (this.continueRunning(batch)) this.admitWaiting(batch);
    return batch;
  }

  /**
   * Waits for the masks of the newest batch, once all earlier ones are complete. A sequence whose mask misses the
   * deadline draws nothing in this step, and sits out the next ones until the mask has come.
   */
  collectMasks(batch: Batch, deadline: number): void {
    for (const chunk of batch.masked) {
      const { sequence } = chunk;
      if (chunk.epoch === sequence.epoch) {
        chunk.masks?.waitForMask(sequence.drawn, deadline);
        if (chunk.masks?.hasMask(sequence.drawn)) continue;
        sequence.computed--;
        sequence.inFlight--;
        this.awaitingMasks.add(sequence);
      }
      Object.assign(chunk, { draws: false, masks: undefined, postponed: true });
    }
  }

  /** Takes in the results of the oldest batch in flight. */
  complete(batch: Batch, results: Int32Array): void {
    let offset = 0;
    for (const chunk of batch.chunks) {
      if (chunk.epoch === chunk.sequence.epoch) this.completeChunk(chunk, results, offset);
      offset += chunk.outputs * RESULT_WORDS;
    }
  }

  /** The state now, and the counts since the last report. */
  report(): SchedulerReport {
    const { counts, running, waiting, pool } = this;
    this.counts = noCounts();
    return { ...counts, running: running.length, waiting: waiting.length, usedBlocks: pool.usedBlocks };
  }

  /** Returns whether every running sequence got its turn, with none preempted. */
  private continueRunning(batch: Batch): boolean {
    const { running, pool } = this;
    const count = running.length;
    for (const sequence of running) {
      if (sequence.wantedRows === 0 || (sequence.masks && this.awaitingMasks.has(sequence))) continue;
      const chunk = batch.propose(sequence);
      if (!chunk) return false;
      while (sequence.blocks.length + pool.freeBlocks < chunk.blockCount) {
        if (this.preemptYoungest() === sequence) return false;
      }
      while (sequence.blocks.length < chunk.blockCount) sequence.blocks.push(pool.allocate());
      batch.add(chunk);
    }
    return running.length === count;
  }

  private admitWaiting(batch: Batch): void {
    const { waiting, pool, options } = this;
    // Those passed over keep their place in the queue, and a slot each.
    let passedOver = 0;
    while (passedOver < Math.min(waiting.length, this.freeSlots.length) && batch.tokens < options.limits.tokens) {
      const sequence = waiting[passedOver];
      const hits = options.prefixCaching ? pool.match(sequence, sequence.reusableLength) : [];
      if (options.prefixCaching && this.isBeingComputed(sequence, hits)) {
        passedOver++;
        continue;
      }
      const chunk = batch.propose(sequence, hits.length * options.blockSize);
      // Room for all its known tokens, and for each running sequence to grow: an early preemption wastes a prefill.
      const blockCount = Math.ceil(sequence.known / options.blockSize);
      const shared = hits.filter((block) => pool.isHeld(block)).length;
      if (!chunk || blockCount - shared + this.running.length > pool.freeBlocks) return;
      waiting.splice(passedOver, 1);
      this.admit(sequence, hits, blockCount);
      batch.add(chunk);
    }
  }

  /** Whether a running sequence is about to cache a good part of what follows the hits. */
  private isBeingComputed(sequence: Sequence, hits: readonly number[]): boolean {
    const { blockSize } = this.options;
    const start = hits.length * blockSize;
    const end = start + Math.max(WORTH_WAITING_TOKENS, blockSize);
    if (end > sequence.reusableLength) return false;
    const wanted = sequence.tokens.subarray(start, end);
    const computes = (other: Sequence): boolean =>
      other.cachedBlocks === hits.length &&
      other.known >= end &&
      (start === 0
        ? other.request.cacheSalt === sequence.request.cacheSalt
        : other.blocks[hits.length - 1] === hits.at(-1)) &&
      wanted.every((token, i) => token === other.tokens[start + i]);
    return this.running.findLast(computes) !== undefined;
  }

  private admit(sequence: Sequence, hits: number[], blockCount: number): void {
    const { pool, options } = this;
    if (sequence.epoch === 0) {
      const cachedTokens = hits.length * options.blockSize;
      this.journal.admitted(sequence.id, cachedTokens, process.uptime() - sequence.submittedAt);
      if (options.prefixCaching && !sequence.scoring) this.counts.prefixQueryTokens += sequence.promptLength;
      this.counts.prefixHitTokens += cachedTokens;
    }
    for (const block of hits) pool.retain(block);
    sequence.cachedBlocks = hits.length;
    sequence.blocks = hits;
    while (sequence.blocks.length < blockCount) sequence.blocks.push(pool.allocate());
    sequence.slot = this.freeSlots.pop() as number;
    this.running.push(sequence);
  }

  private completeChunk(chunk: Chunk, results: Int32Array, first: number): void {
    const { sequence, position, rows, outputs, draws } = chunk;
    const { id, request } = sequence;
    const end = position + rows;
    let ending: Ending | undefined;
    for (let row = end - outputs, offset = first; row < end; row++, offset += RESULT_WORDS) {
      const token = results[offset + ResultField.token];
      if (token === FAILED_TOKEN) {
        this.finish(sequence, Entry.failed);
        return;
      }
      if (draws && row === end - 1) {
        sequence.append(token);
        this.journal.result(id, Entry.drawn, results, offset, request.logprobs);
        if (sequence.stopTokens.has(token)) ending = Entry.stopped;
        else if (sequence.known === sequence.promptLength + request.maxTokens) ending = Entry.reachedLength;
      } else if (sequence.scoring && row === sequence.scored) {
        sequence.scored++;
        this.journal.result(id, Entry.scored, results, offset, request.promptLogprobs);
        if (request.maxTokens === 0 && !sequence.scoring) ending = Entry.reachedLength;
      }
    }
    // These logits are finite, and so are the keys and values that they attended to.
    const settled = chunk.postponed ? end - 1 : end;
    while (this.options.prefixCaching && (sequence.cachedBlocks + 1) * this.options.blockSize <= settled) {
      this.pool.publish(sequence, sequence.blocks, sequence.cachedBlocks++);
    }
    if (ending !== undefined) this.finish(sequence, ending);
  }

  private finish(sequence: Sequence, ending: Ending): void {
    this.journal.ended(sequence.id, ending);
    this.abort(sequence.id);
  }

  private preemptYoungest(): Sequence {
    const sequence = this.running[this.running.length - 1];
    this.release(sequence);
    this.waiting.unshift(sequence);
    this.counts.preemptions++;
    return sequence;
  }

  /** Steps run in order, so whoever gets the slot or a block next writes it after the steps in flight are done. */
  private release(sequence: Sequence): void {
    this.running.splice(this.running.indexOf(sequence), 1);
    this.awaitingMasks.delete(sequence);
    this.freeSlots.push(sequence.slot);
    this.pool.release(sequence.blocks);
    sequence.slot = -1;
    sequence.blocks = [];
    sequence.cachedBlocks = sequence.computed = sequence.inFlight = 0;
    sequence.epoch++;
  }
}
