import { FAILED_TOKEN, RESULT_WORDS, ResultField, type StepLimits } from "../program/step-layout.js";
import type { GenerationRequest, StepReport } from "./api.js";
import { Batch, type Chunk } from "./batch.js";
import { type CacheOptions, Caches, type Match } from "./caches.js";
import { type DraftChoice, type DraftOptions, DraftPolicy } from "./draft-policy.js";
import { type Ending, Entry, Journal } from "./journal.js";
import type { MaskChannel } from "./mask-channel.js";
import { Sequence } from "./sequence.js";

export interface SchedulerOptions extends CacheOptions {
  limits: StepLimits;
  /** Of a pipeline, which takes no drafts. Its first stage learns each drawn token from a later step. */
  stages?: number;
  drafts?: DraftOptions;
}

type Counts = Pick<StepReport, "preemptions" | "prefixQueryTokens" | "prefixHitTokens" | "speculation">;
export type SchedulerReport = Counts & Pick<StepReport, "running" | "waiting" | "usedBlocks" | "usedStates">;

/** Of the rows that older sequences leave, what a prompt takes while others are behind it. */
const PROMPT_SHARE = 3 / 4;

function noCounts(): Counts {
  return { preemptions: 0, prefixQueryTokens: 0, prefixHitTokens: 0 };
}

/** Decides each step from counts alone, so it can do so before the previous step's tokens are known. */
export class Scheduler {
  readonly journal = new Journal();
  private readonly caches: Caches;
  private readonly policy: DraftPolicy | undefined;
  private readonly stages: number;
  private readonly sequences = new Map<number, Sequence>();
  /** In the order of admission, in which they get their rows. */
  private readonly running: Sequence[] = [];
  private readonly waiting: Sequence[] = [];
  private readonly awaitingMasks = new Set<Sequence>();
  private readonly freeSlots: number[];
  private counts = noCounts();

  constructor(private readonly options: SchedulerOptions) {
    this.caches = new Caches(options, options.drafts?.recurrent ?? false);
    this.policy = options.drafts && new DraftPolicy(options.drafts);
    this.stages = options.stages ?? 1;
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
    const batch = new Batch(this.options.limits, this.options.blockSize, this.stages > 1);
    if (this.continueRunning(batch)) this.admitWaiting(batch);
    this.caches.endStep();
    batch.groupByPrefix();
    return batch;
  }

  /**
   * Waits for the masks of the newest batch, once all earlier ones are complete. A sequence whose mask misses the
   * deadline draws nothing in this step. It tries again in the next, and then sits out until the mask has come.
   */
  collectMasks(batch: Batch, deadline: number): void {
    for (const chunk of batch.masked) {
      const { sequence } = chunk;
      if (chunk.epoch === sequence.epoch) {
        chunk.masks?.waitForMask(sequence.drawn, deadline);
        if (chunk.masks?.hasMask(sequence.drawn)) continue;
        sequence.rewind(chunk, 1);
        if (sequence.lateMask === sequence.drawn) this.awaitingMasks.add(sequence);
        sequence.lateMask = sequence.drawn;
      }
      Object.assign(chunk, { draws: false, masks: undefined, postponed: true });
    }
  }

  /** Takes in the results of the oldest batch in flight, and the time that it took. */
  complete(batch: Batch, results: Int32Array, milliseconds: number): void {
    let offset = 0;
    for (const chunk of batch.chunks) {
      if (chunk.epoch === chunk.sequence.epoch) this.completeChunk(chunk, results, offset);
      this.caches.releaseChunk(chunk);
      offset += chunk.outputs * RESULT_WORDS;
    }
    this.policy?.recordStep(batch, milliseconds);
  }

  /** The state now, and the counts since the last report. */
  report(): SchedulerReport {
    const { counts, running, waiting, caches } = this;
    this.counts = noCounts();
    const used = { usedBlocks: caches.blocks.usedBlocks, usedStates: caches.usedStates };
    return { ...counts, running: running.length, waiting: waiting.length, ...used };
  }

  /** Returns whether every running sequence got its turn, with none preempted. */
  private continueRunning(batch: Batch): boolean {
    const { running, caches, stages } = this;
    const count = running.length;
    // Each of a pipeline's steps takes a share of the streams, so that every stage has work.
    let streamsLeft = Math.ceil(count / stages);
    const { tokens, outputs } = this.options.limits;
    const choices = this.policy?.choose(running, Math.min(tokens, outputs));
    for (const sequence of running) {
      if (sequence.wantedRows === 0 || (sequence.masks && this.awaitingMasks.has(sequence))) continue;
      if (stages > 1 && (sequence.inFlight > 0 || (sequence.wantedRows === 1 && streamsLeft-- <= 0))) continue;
      const isLast = sequence === running.at(-1) && this.waiting.length === 0;
      const chunk = batch.propose(sequence, 0, isLast ? 1 : PROMPT_SHARE);
      if (!chunk) return false;
      while (sequence.blocks.length + caches.blocks.freeBlocks < chunk.blockCount) {
        if (this.preemptYoungest() === sequence) return false;
      }
      caches.grow(sequence, chunk.blockCount);
      const choice = choices?.get(sequence);
      if (choice) this.addDrafts(batch, chunk, choice);
      batch.add(chunk);
    }
    return running.length === count;
  }

  /** Drafts get only the rows and memory that nobody needs. */
  private addDrafts(batch: Batch, chunk: Chunk, { length, odds }: DraftChoice): void {
    const { sequence } = chunk;
    const load = this.running.length;
    const rows = batch.draftRoom(chunk, load - batch.chunks.length - 1);
    const drafts = Math.min(length, rows, sequence.draftRoom, this.caches.draftRoom(chunk, load - 1));
    if (drafts <= 0) return;
    batch.appendDrafts(chunk, drafts);
    chunk.odds = odds;
    this.caches.grow(sequence, chunk.blockCount);
  }

  private admitWaiting(batch: Batch): void {
    const { waiting, running, caches, options } = this;
    // Long prompts go one at a time, since side by side both would end late. Short ones use the share that is left.
    const isLong = (rows: number): boolean => rows > options.limits.tokens;
    const longRunning = waiting.length > 0 && running.some((sequence) => isLong(sequence.wantedRows));
    // Those passed over keep their place in the queue, and a slot each.
    let passedOver = 0;
    while (passedOver < Math.min(waiting.length, this.freeSlots.length) && batch.tokens < options.limits.tokens) {
      const sequence = waiting[passedOver];
      const match = caches.match(sequence);
      const cachedTokens = match.hitCount * options.blockSize;
      if ((longRunning && isLong(sequence.known - cachedTokens)) || caches.isBeingComputed(sequence, match, running)) {
        passedOver++;
        continue;
      }
      if (!batch.propose(sequence, cachedTokens) || !caches.hasRoom(sequence, match, running.length)) return;
      waiting.splice(passedOver, 1);
      this.admit(sequence, match, cachedTokens);
      // Now that it has its recurrence, the chunk may end sooner, at a snapshot.
      batch.add(batch.propose(sequence, cachedTokens) as Chunk);
    }
  }

  private admit(sequence: Sequence, match: Match, cachedTokens: number): void {
    if (sequence.epoch === 0) {
      this.journal.admitted(sequence.id, cachedTokens, process.uptime() - sequence.submittedAt);
      if (this.options.prefixCaching && !sequence.scoring) this.counts.prefixQueryTokens += sequence.promptLength;
      this.counts.prefixHitTokens += cachedTokens;
    }
    this.caches.acquire(sequence, match);
    sequence.slot = this.freeSlots.pop() as number;
    this.running.push(sequence);
  }

  private completeChunk(chunk: Chunk, results: Int32Array, first: number): void {
    const { sequence, position, rows, outputs, draws, drafts } = chunk;
    const { id, request } = sequence;
    const firstDraw = draws ? position + rows - 1 - drafts : Infinity;
    // It shrinks to the row that ends the sequence, or whose draw differs from the draft after it.
    let end = position + rows;
    let ending: Ending | undefined;
    for (let row = end - outputs, offset = first; row < end; row++, offset += RESULT_WORDS) {
      const token = results[offset + ResultField.token];
      if (token === FAILED_TOKEN) {
        this.finish(sequence, Entry.failed);
        return;
      }
      if (row >= firstDraw) {
        sequence.append(token);
        sequence.match = results[offset + ResultField.match];
        this.journal.result(id, Entry.drawn, results, offset, request.logprobs);
        if (sequence.stopTokens.has(token)) ending = Entry.stopped;
        else if (sequence.known === sequence.promptLength + request.maxTokens) ending = Entry.reachedLength;
        if (ending !== undefined || !results[offset + ResultField.accepted]) end = row + 1;
      } else if (sequence.scoring && row === sequence.scored) {
        sequence.scored++;
        this.journal.result(id, Entry.scored, results, offset, request.promptLogprobs);
        if (request.maxTokens === 0 && !sequence.scoring) ending = Entry.reachedLength;
      }
    }
    if (drafts > 0) this.settleDrafts(chunk, end - position - 1);
    if (sequence.newest === chunk) sequence.newest = undefined;
    // These logits are finite, and so are the keys and values that they attended to.
    this.caches.publish(chunk, chunk.postponed ? end - 1 : end);
    if (ending !== undefined) this.finish(sequence, ending);
  }

  private settleDrafts(chunk: Chunk, accepted: number): void {
    chunk.sequence.rewind(chunk, chunk.drafts - accepted);
    this.policy?.recordVerdicts(chunk, accepted);
    this.counts.speculation ??= { drafts: 0, draftTokens: 0, accepted: [] };
    const { speculation } = this.counts;
    speculation.drafts++;
    speculation.draftTokens += chunk.drafts;
    for (let at = 0; at < accepted; at++) speculation.accepted[at] = (speculation.accepted[at] ?? 0) + 1;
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

  private release(sequence: Sequence): void {
    this.running.splice(this.running.indexOf(sequence), 1);
    this.awaitingMasks.delete(sequence);
    this.freeSlots.push(sequence.slot);
    this.caches.release(sequence);
    sequence.slot = -1;
    sequence.newest = undefined;
    sequence.sent = sequence.computed = sequence.inFlight = 0;
    sequence.epoch++;
  }
}
