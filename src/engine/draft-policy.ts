import type { Batch, Chunk } from "./batch.js";
import { DraftCost } from "./draft-cost.js";
import type { Sequence } from "./sequence.js";

export interface DraftOptions {
  /** For one sequence in one step, up to MAX_DRAFTS. */
  most: number;
  /** Without this, every sequence gets `most` whenever there is room. */
  adaptive: boolean;
  /** No sequence drafts while more than this many are running. */
  mostLoad?: number;
  /** Present when drafts come from a lookup: the shortest match that is worth continuing. */
  leastMatch?: number;
  /** Whether the drafter may have recurrent state. */
  recurrent: boolean;
  /** A first guess at how many rows cost the device as much as reading the weights. */
  freeRows: number;
}

/** The chance that a draft is accepted, given that those before it were. With no news it drifts back to a prior. */
export class Odds {
  private accepted = 0;
  private judged = 0;

  /** `memory` is how many estimates a verdict counts for. */
  constructor(private readonly memory: number) {}

  estimate(prior: number): number {
    const kept = 1 - 1 / this.memory;
    this.accepted *= kept;
    this.judged *= kept;
    return (this.accepted + PRIOR_VERDICTS * prior) / (this.judged + PRIOR_VERDICTS);
  }

  record(accepted: number, drafts: number): void {
    this.accepted += accepted;
    this.judged += Math.min(accepted + 1, drafts);
  }
}

const PRIOR_VERDICTS = 4;
const SHARED_MEMORY = 1000;
const SEQUENCE_MEMORY = 20;
const MODEL_PRIOR = 0.7;
/** For matches of 1, 2 to 3, 4 to 7, 8 to 15, and more tokens. */
const MATCH_PRIORS = [0.1, 0.25, 0.45, 0.7, 0.9];
/** A first guess at a model's pass, as a share of a plain step. */
const PASS_COST = 0.05;

/** Devices round a step's rows up, so even one draft may cost this many for every other sequence. */
const PADDING_DRAFTS = 0.5;
/** Up to this load, a model drafts in full for a sequence's first step, which renews both estimates. */
const MOST_TRIAL_LOAD = 4;

export interface DraftChoice {
  length: number;
  /** What its verdicts will bear on. */
  odds?: Odds;
}

/** The length that gives the most tokens in a given time, when each draft adds `cost` of a plain step, and its yield. */
function bestLength(chance: number, cost: number, most: number): { length: number; accepted: number } {
  let [length, accepted, next] = [0, 0, chance];
  while (length < most && next * (1 + cost * length) > cost * (1 + accepted)) {
    length++;
    accepted += next;
    next *= chance;
  }
  return { length, accepted };
}

/** Chooses draft lengths from how often drafts have been accepted, and what they have cost at the present load. */
export class DraftPolicy {
  /** One for each of MATCH_PRIORS, or the first alone for a model. */
  private readonly shared = MATCH_PRIORS.map(() => new Odds(SHARED_MEMORY));
  /** By the binary logarithm of the sequences in a step. */
  private readonly costs: DraftCost[] = [];

  constructor(private readonly options: DraftOptions) {}

  /** The drafts that the next step should have, if it can hold `rows` rows with their logits. */
  choose(running: readonly Sequence[], rows: number): Map<Sequence, DraftChoice> {
    const { most, adaptive, mostLoad = Infinity, leastMatch = 0 } = this.options;
    const load = running.length;
    const able = load > mostLoad ? [] : running.filter((sequence) => sequence.match >= leastMatch && sequence.canDraft);
    if (!adaptive || able.length === 0) return new Map(able.map((sequence) => [sequence, { length: most }]));

    const untried = leastMatch === 0 && load <= MOST_TRIAL_LOAD ? able.filter((sequence) => !sequence.odds) : [];
    const choices = new Map<Sequence, DraftChoice>();
    const { share, wantsPlainStep } = this.costAt(load);
    let gain = -share * PADDING_DRAFTS * (load - 1);
    let room = rows - load;
    for (const sequence of able) {
      if (room <= 0) break;
      const kind = leastMatch > 0 ? Math.min(Math.floor(Math.log2(sequence.match)), MATCH_PRIORS.length - 1) : 0;
      const odds = this.shared[kind];
      const chance = leastMatch > 0 ? odds.estimate(MATCH_PRIORS[kind]) : this.chanceFor(sequence);
      const { length, accepted } = bestLength(chance, share, Math.min(most, room));
      room -= length;
      if (length > 0) choices.set(sequence, { length, odds });
      gain += accepted - share * length;
    }
    if (gain <= 0 || wantsPlainStep) choices.clear();
    for (const sequence of untried) choices.set(sequence, { length: most, odds: this.shared[0] });
    return choices;
  }

  recordVerdicts({ sequence, odds, drafts }: Chunk, accepted: number): void {
    odds?.record(accepted, drafts);
    sequence.odds?.record(accepted, drafts);
  }

  recordStep({ chunks, tokens, drafts }: Batch, milliseconds: number): void {
    if (tokens === chunks.length + drafts) this.costAt(chunks.length).record(chunks.length, drafts, milliseconds);
  }

  private chanceFor(sequence: Sequence): number {
    sequence.odds ??= new Odds(SEQUENCE_MEMORY);
    return sequence.odds.estimate(this.shared[0].estimate(MODEL_PRIOR));
  }

  private costAt(load: number): DraftCost {
    const { leastMatch, freeRows } = this.options;
    const level = Math.ceil(Math.log2(load));
    this.costs[level] ??= new DraftCost((leastMatch ? 0 : PASS_COST) + 2 ** level / (2 ** level + freeRows));
    return this.costs[level];
  }
}
