import { Piscina } from "piscina";
import { type Grammar, GrammarError } from "./grammar.js";
import { type CompileTask, type FollowTask, Pulse, type Refusal, type WorkerData } from "./tasks.js";
import type { TokenTable } from "./token-table.js";

export interface Deadlines {
  compileMs: number;
  maskMs: number;
}

/** A compiled grammar takes up to a few megabytes. */
const CACHED_GRAMMARS = 32;

/** One grammar thread, from the HTTP thread. It is a pool of its own, as a grammar is used where it was compiled. */
export class GrammarThread {
  /** The grammar being compiled. Meanwhile the thread answers no masks. */
  compiling: string | undefined;
  /** How many sequences it follows. */
  followed = 0;
  /** The grammar of the newest of them. */
  lastFollowed: string | undefined;
  stopped = false;
  /** The sequence whose mask ran out of time. */
  culprit: number | undefined;
  readonly #pool: Piscina;
  readonly #pulse = new Int32Array(new SharedArrayBuffer(4 * Object.keys(Pulse).length));
  /** Least recently used first. */
  readonly #cache = new Set<string>();
  #watchdog: NodeJS.Timeout | undefined;

  constructor(
    table: TokenTable,
    private readonly deadlines: Deadlines,
  ) {
    this.#pool = new Piscina({
      filename: new URL("../../dist/grammar/worker.js", import.meta.url).href,
      workerData: { table, pulse: this.#pulse } satisfies WorkerData,
      minThreads: 1,
      maxThreads: 1,
      concurrentTasksPerWorker: 2 ** 20,
      atomics: "disabled",
      recordTiming: false,
    });
    // Piscina replaces a worker that dies, and the new one would hold none of the grammars.
    this.#pool.on("workerDestroy", () => this.stop()).on("error", () => this.stop());
  }

  holds(key: string): boolean {
    return this.#cache.has(key);
  }

  /** One at a time. */
  async compile(key: string, grammar: Grammar): Promise<void> {
    const [evicted] = this.#cache.size < CACHED_GRAMMARS ? [] : this.#cache;
    this.#cache.delete(evicted);
    this.compiling = key;
    let late = false;
    const timer = setTimeout(() => {
      late = true;
      this.stop();
    }, this.deadlines.compileMs);
    let refusal: Refusal | undefined;
    try {
      refusal = await this.#pool.run({ key, grammar, evicted } satisfies CompileTask);
    } catch (error) {
      this.stop();
      if (late)
        throw new GrammarError(`is too complex: it did not compile within ${this.deadlines.compileMs / 1000} s`);
      throw error;
    } finally {
      clearTimeout(timer);
      this.compiling = undefined;
    }
    if (refusal?.damaged) this.stop();
    if (refusal) throw new GrammarError(refusal.problem, refusal.field);
    this.#cache.add(key);
  }

  /** Resolves to false if the task was recalled. */
  async follow(task: FollowTask): Promise<boolean> {
    this.#cache.delete(task.key);
    this.#cache.add(task.key);
    this.lastFollowed = task.key;
    if (this.followed++ === 0) this.#watch();
    try {
      return await this.#pool.run(task, { name: "follow" });
    } finally {
      if (--this.followed === 0) clearInterval(this.#watchdog);
    }
  }

  /** Rejects all its tasks. */
  stop(): void {
    if (this.stopped) return;
    this.stopped = true;
    void this.#pool.destroy();
  }

  #watch(): void {
    let seen = "";
    this.#watchdog = setInterval(() => {
      const sequence = Atomics.load(this.#pulse, Pulse.sequence);
      const now = `${sequence} ${Atomics.load(this.#pulse, Pulse.masks)}`;
      if (sequence !== 0 && now === seen) {
        this.culprit = sequence;
        this.stop();
      }
      seen = now;
    }, this.deadlines.maskMs).unref();
  }
}
