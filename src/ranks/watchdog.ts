import { setTimeout } from "node:timers/promises";
import { Word } from "./control.js";
import type { RankWorkers } from "./rank-workers.js";

const TICK_MS = 100;
/** How long the ranks that were only waiting get to give up. */
const GIVE_UP_TICKS = 10;

/**
 * Calls `onStall` when the scheduler has had work, and completed no step, for `seconds`. It counts ticks rather than
 * reading the clock, so time in which the whole process was suspended does not count. Returns a function that ends it.
 */
export function watchSteps(control: Int32Array, seconds: number, onStall: () => void): () => void {
  let seen = "";
  let stalledTicks = 0;
  const timer = setInterval(() => {
    const idleAt = Atomics.load(control, Word.idleAt);
    const progress = `${idleAt} ${Atomics.load(control, Word.stepsCompleted)}`;
    const idle = idleAt === Atomics.load(control, Word.doorbell);
    stalledTicks = idle || progress !== seen ? 0 : stalledTicks + 1;
    seen = progress;
    if (stalledTicks * TICK_MS <= seconds * 1000) return;
    clearInterval(timer);
    onStall();
  }, TICK_MS).unref();
  return () => clearInterval(timer);
}

/** After an abort, the ranks that were waiting for another end. The one that they waited for does not. */
export async function findStuckRanks(ranks: RankWorkers): Promise<number[]> {
  for (let tick = 0; tick < GIVE_UP_TICKS && ranks.laggards.length > 1; tick++) await setTimeout(TICK_MS);
  return ranks.laggards;
}
