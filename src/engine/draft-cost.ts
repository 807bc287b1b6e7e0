/** The prior counts as much as two steps whose lengths differ by one draft. */
const PRIOR_WEIGHT = 1;
const KEPT_EACH_STEP = 0.9995;
const LEAST_SHARE = 0.01;
/** No draft adds more of a plain step than this: a larger change in time is a disturbance. */
const MOST_SHARE = 2;
/** Steps with drafts, between two plain ones to compare with. */
const FIRST_PATIENCE = 8;
const MOST_PATIENCE = 128;

/**
 * What one more draft for every sequence adds to a step at one load, as a share of a plain step. It is fitted to the
 * differences between consecutive steps, which cancel the slow growth of the contexts.
 */
export class DraftCost {
  private weight = 0;
  private weightedShares = 0;
  private last = { sequences: 0, length: 0, milliseconds: 0 };
  private stepsSincePlain = 0;
  private patience = FIRST_PATIENCE;

  constructor(private readonly prior: number) {}

  get share(): number {
    return Math.max(LEAST_SHARE, (PRIOR_WEIGHT * this.prior + this.weightedShares) / (PRIOR_WEIGHT + this.weight));
  }

  /** True for one step only, though the next is scheduled before that one is recorded. */
  get wantsPlainStep(): boolean {
    return this.stepsSincePlain === this.patience;
  }

  record(sequences: number, drafts: number, milliseconds: number): void {
    if (drafts === 0 && this.stepsSincePlain >= this.patience)
      this.patience = Math.min(2 * this.patience, MOST_PATIENCE);
    this.stepsSincePlain = drafts > 0 ? (this.stepsSincePlain + 1) % (2 * this.patience) : 0;
    this.weight *= KEPT_EACH_STEP;
    this.weightedShares *= KEPT_EACH_STEP;

    const step = { sequences, length: drafts / sequences, milliseconds };
    const [shorter, longer] = step.length < this.last.length ? [step, this.last] : [this.last, step];
    this.last = step;
    const change = longer.length - shorter.length;
    if (change === 0 || shorter.sequences !== longer.sequences) return;
    const plain = shorter.milliseconds / (1 + this.share * shorter.length);
    const share = (longer.milliseconds - shorter.milliseconds) / change / plain;
    this.weight += change ** 2;
    this.weightedShares += change ** 2 * Math.min(Math.max(share, -MOST_SHARE), MOST_SHARE);
  }
}
