/** The words that the HTTP thread and all ranks share. The counters wrap, so only their differences mean anything. */
export const Word = {
  /** Not zero once the ranks are to stop. Devices watch it while they wait for other ranks. */
  abort: 0,
  /** Counts the commands sent to the scheduler. */
  doorbell: 1,
  /** The doorbell's value when the scheduler last ran out of work. */
  idleAt: 2,
  stepsCompleted: 3,
  stepsPublished: 4,
  /** One word for each rank that reads steps: all of a node's but rank 0. */
  stepsTaken: 5,
} as const;

export function createControl(readers: number): Int32Array {
  return new Int32Array(new SharedArrayBuffer(4 * (Word.stepsTaken + readers)));
}

export function ring(control: Int32Array, word: number): void {
  Atomics.add(control, word, 1);
  Atomics.notify(control, word);
}

export function isAborted(control: Int32Array): boolean {
  return Atomics.load(control, Word.abort) !== 0;
}

/** Stops and wakes every rank. Only the first caller gets true: later failures are consequences of the first. */
export function abortRanks(control: Int32Array): boolean {
  if (Atomics.exchange(control, Word.abort, 1) !== 0) return false;
  for (let word = Word.doorbell; word < control.length; word++) ring(control, word);
  return true;
}

/** Blocks while the word holds `value`. Returns false if the ranks have been aborted. */
export function waitForChange(control: Int32Array, word: number, value: number): boolean {
  while (Atomics.load(control, word) === value && !isAborted(control)) Atomics.wait(control, word, value);
  return !isAborted(control);
}
