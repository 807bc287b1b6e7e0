import { Piscina } from "piscina";

const IDLE_MS = 600_000;

/**
 * For work that cannot be paused and would hold up every stream. The thread starts at its first task, takes one at a
 * time, and ends when it has long been idle. `worker` is a path within src/text.
 */
export function sideThread<Task, Result>(worker: string, workerData: string): Piscina<Task, Result> {
  const filename = new URL(`../../dist/text/${worker}`, import.meta.url).href;
  const options = { minThreads: 0, maxThreads: 1, idleTimeout: IDLE_MS, recordTiming: false };
  // A thread that fails with no task has lost nothing, and the next task starts another.
  return new Piscina<Task, Result>({ filename, workerData, atomics: "disabled", ...options }).on("error", () => {});
}
