import { createHash } from "node:crypto";
import { availableParallelism } from "node:os";
import type { Constraint } from "../engine/api.js";
import type { MaskChannel } from "../engine/mask-channel.js";
import type { StopRules } from "./compiler.js";
import type { Grammar } from "./grammar.js";
import { type Deadlines, GrammarThread } from "./thread.js";
import type { TokenTable } from "./token-table.js";

export interface PoolOptions extends Deadlines {
  threads: number;
}

const DEFAULTS: PoolOptions = {
  threads: Math.max(4, Math.min(8, availableParallelism() >> 1)),
  compileMs: 20_000,
  maskMs: 2000,
};

/** How often a sequence moves to another thread when its own is stopped over someone else's grammar. */
const MOST_MOVES = 3;

/** A thread computes about this many masks during a forward pass. More sequences get a copy of their grammar. */
const CROWD = 32;
/** A copy takes as long as many tokens, so up to this many share a thread until it is ready. */
const MOST_CROWDED = 128;

function flagAfter(event: Promise<void>): Int32Array {
  const flag = new Int32Array(new SharedArrayBuffer(4));
  event.then(() => Atomics.store(flag, 0, 1)).catch(() => {});
  return flag;
}

/** Threads start as they are needed. While there are enough, no two grammars in use share one, or delay each other. */
export class GrammarPool {
  readonly #options: PoolOptions;
  #threads: GrammarThread[] = [];
  readonly #compilations = new Map<string, Promise<void>>();
  #lastId = 0;
  #closed = false;

  constructor(
    private readonly table: TokenTable,
    options: Partial<PoolOptions> = {},
  ) {
    this.#options = { ...DEFAULTS, ...options };
  }

  /** Rejects with a GrammarError if the grammar is at fault. */
  async compile(grammar: Grammar, endTokens: readonly number[]): Promise<Constraint> {
    const key = createHash("sha256").update(JSON.stringify(grammar)).digest("base64");
    await this.#withThread(key, grammar, async () => {});
    return {
      endTokens,
      follow: (channel, stops): void => {
        this.#follow(key, grammar, channel, stops).catch(() => channel.fail());
      },
    };
  }

  close(): void {
    this.#closed = true;
    for (const thread of this.#threads) thread.stop();
  }

  async #follow(key: string, grammar: Grammar, channel: MaskChannel, stops: StopRules): Promise<void> {
    const id = (this.#lastId++ % (2 ** 31 - 1)) + 1;
    let moves = 0;
    for (let done = false; !done && !channel.closed; ) {
      await this.#withThread(key, grammar, async (thread, copy) => {
        try {
          done = await thread.follow({ id, key, memory: channel.memory, recall: copy && flagAfter(copy), ...stops });
        } catch (error) {
          if (!thread.stopped || thread.culprit === id || moves++ === MOST_MOVES) throw error;
        }
      });
    }
  }

  /** Calls `use` at a moment when the thread holds the grammar. If the thread is crowded, `copy` will make room. */
  async #withThread(
    key: string,
    grammar: Grammar,
    use: (thread: GrammarThread, copy?: Promise<void>) => Promise<void>,
  ): Promise<void> {
    for (;;) {
      if (this.#closed) throw new Error("The grammar pool is closed");
      this.#threads = this.#threads.filter((thread) => !thread.stopped);
      const free = this.#threads.filter((thread) => thread.compiling === undefined);
      free.sort((a, b) => a.followed - b.followed);
      const hasRoom = ({ followed, lastFollowed }: GrammarThread): boolean =>
        followed === 0 || (lastFollowed === key && followed < CROWD);
      const mustShare = free[0]?.followed !== 0 && !this.#mayGrow && !this.#compilations.has(key);
      const holder = free.find((thread) => thread.holds(key) && (mustShare || hasRoom(thread)));
      if (holder) return use(holder);
      const compilation = this.#compilations.get(key) ?? this.#startCompiling(key, grammar, free);
      const crowded = free.find(
        (thread) => thread.holds(key) && thread.lastFollowed === key && thread.followed < MOST_CROWDED,
      );
      if (crowded) {
        // A copy that fails harms no one who stays.
        compilation?.catch(() => {});
        return use(crowded, compilation);
      }
      await (compilation ?? Promise.race(this.#compilations.values()).catch(() => {}));
    }
  }

  get #mayGrow(): boolean {
    return this.#threads.length < this.#options.threads;
  }

  /** `free` starts with the least busy. Undefined if every thread is compiling. */
  #startCompiling(key: string, grammar: Grammar, free: GrammarThread[]): Promise<void> | undefined {
    let thread: GrammarThread | undefined = free[0];
    if (thread?.followed !== 0 && this.#mayGrow) {
      thread = new GrammarThread(this.table, this.#options);
      this.#threads.push(thread);
    }
    const compilation = thread?.compile(key, grammar).finally(() => this.#compilations.delete(key));
    if (compilation) this.#compilations.set(key, compilation);
    return compilation;
  }
}
