import type { StepRunner } from "../model/api.js";
import { MAX_STEPS_IN_FLIGHT } from "../program/step-layout.js";

/**
 * The last stage of a pipeline, as the scheduler needs it: able to take any number of steps at once, and never
 * waiting in `run` for the earlier stages. A device whose `run` blocks gets each step only when its result is wanted.
 */
export function queueSteps(runner: StepRunner, asynchronous: boolean): StepRunner {
  const ahead = asynchronous ? MAX_STEPS_IN_FLIGHT : 0;
  const queued: { method: "run" | "resume"; words: Int32Array }[] = [];
  let started = 0;
  const startUpTo = (count: number): void => {
    for (; queued.length > 0 && (started < count || queued[0].method === "resume"); queued.shift()) {
      runner[queued[0].method](queued[0].words);
      if (queued[0].method === "run") started++;
    }
  };
  const enqueue = (method: "run" | "resume", words: Int32Array): void => {
    queued.push({ method, words: words.slice() });
    startUpTo(ahead);
  };
  return {
    run: (step) => enqueue("run", step),
    resume: (lateWords) => enqueue("resume", lateWords),
    wait(results): number {
      startUpTo(1);
      const milliseconds = runner.wait(results);
      started--;
      startUpTo(ahead);
      return milliseconds;
    },
  };
}
