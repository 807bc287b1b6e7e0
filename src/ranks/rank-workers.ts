import { EventEmitter } from "node:events";
import { setTimeout } from "node:timers/promises";
import { MessageChannel, MessagePort } from "node:worker_threads";
import { Piscina } from "piscina";
import { loadAddon } from "../program/addon.js";
import { abortRanks, createControl } from "./control.js";
import type { Rank } from "./rank.js";
import { placeOfRank, type RankPlace, ranksOfNode, type Topology } from "./topology.js";
import type { RankCall, RankFault, RankMessage, RankMethod, RankTask } from "./worker.js";

/** How long an aborted rank gets to leave its collective and close its device. */
const STOP_PATIENCE_MS = 2000;

interface RankThread {
  pool: Piscina;
  port: MessagePort;
  ended: Promise<void>;
  /** Calls are answered in order. */
  awaitingResults: ((value: never) => void)[];
}

interface RankEvents {
  progress: [rank: number, fraction: number];
  /** At most once: the first failure stops every rank. */
  fault: [rank: number, fault: RankFault];
}

/** This node's ranks, from the main thread: one piscina pool and one long task each. An index counts within the node. */
export class RankWorkers extends EventEmitter<RankEvents> {
  /** Each one's rank among those of all nodes. */
  readonly members: number[];
  /** The indices of those that read their steps from the channel. */
  readonly followers: number[];
  readonly control: Int32Array;
  /** The ranks whose task has not ended. */
  private readonly live = new Set<number>();
  private readonly closing = new Set<number>();
  private readonly threads: RankThread[];
  /** Node joins every thread on its way out, which one that is stuck in a native call would prevent. */
  private readonly exitNow = loadAddon().exitProcess;

  constructor(topology: Topology, node: number) {
    super();
    this.members = ranksOfNode(topology, node);
    this.followers = [...this.members.keys()].filter((index) => this.members[index] > 0);
    this.control = createControl(this.followers.length);
    this.threads = this.members.map((rank) => this.spawn(rank, placeOfRank(topology, rank)));
    process.on("exit", this.exitNow);
  }

  /** Never settles if a rank fails first; the `fault` event says so. */
  call<M extends RankMethod>(
    index: number,
    method: M,
    ...args: Parameters<Rank[M]>
  ): Promise<Awaited<ReturnType<Rank[M]>>> {
    const { port, awaitingResults } = this.threads[index];
    const ports = (args as unknown[]).filter((argument) => argument instanceof MessagePort);
    port.postMessage({ method, args } satisfies RankCall, ports);
    return new Promise((resolve) => awaitingResults.push(resolve));
  }

  each<T>(action: (index: number) => Promise<T>): Promise<T[]> {
    return Promise.all(this.threads.map((_, index) => action(index)));
  }

  /** Tells every rank to end. Returns false if they had been aborted already. */
  abort(): boolean {
    for (const { port } of this.threads) port.postMessage(null satisfies RankCall);
    return abortRanks(this.control);
  }

  /** Reports a failure that no rank of this node has noticed, unless one has come before. */
  fail(rank: number, fault: RankFault): void {
    if (this.abort()) this.emit("fault", rank, fault);
  }

  /** After an abort: the ranks that are still in their step or, failing those, still closing their device. */
  get laggards(): number[] {
    const inStep = [...this.live].filter((rank) => !this.closing.has(rank));
    return inStep.length > 0 ? inStep : [...this.live];
  }

  /** Leaves a stuck thread behind rather than wait for it. */
  async close(): Promise<void> {
    this.abort();
    const ended = Promise.all(this.threads.map((thread) => thread.ended));
    await Promise.race([ended, setTimeout(STOP_PATIENCE_MS, undefined, { ref: false })]);
    if (this.live.size > 0) return;
    for (const { port } of this.threads) port.close();
    await Promise.all(this.threads.map(({ pool }) => pool.destroy()));
    process.off("exit", this.exitNow);
  }

  private spawn(rank: number, place: RankPlace): RankThread {
    const filename = new URL("../../dist/ranks/worker.js", import.meta.url).href;
    const pool = new Piscina({ filename, minThreads: 1, maxThreads: 1, atomics: "disabled", recordTiming: false });
    const { port1: port, port2 } = new MessageChannel();
    const awaitingResults: RankThread["awaitingResults"] = [];
    port.on("message", (message: RankMessage) => {
      if (message.kind === "result") awaitingResults.shift()?.(message.value as never);
      else if (message.kind === "progress") this.emit("progress", rank, message.fraction);
      else if (message.kind === "closing") this.closing.add(rank);
      else this.emit("fault", rank, message.fault);
    });
    // For a thread that died with no chance to report it, as when it runs out of heap.
    const died = ({ message, stack }: Error): void => this.fail(rank, { message, stack });
    pool.on("error", died);
    this.live.add(rank);
    const task: RankTask = { place, control: this.control, port: port2 };
    const ended = pool
      .run(task, { transferList: [port2] })
      .catch(died)
      .finally(() => this.live.delete(rank));
    return { pool, port, ended, awaitingResults };
  }
}
