import { EventEmitter, once } from "node:events";
import { setTimeout } from "node:timers/promises";
import { MessageChannel, type MessagePort, Worker } from "node:worker_threads";
import type { Logger } from "pino";
import type { LinkCommand, LinkEvent, NodeMessage, NodeSettings } from "./protocol.js";

/** How long the other nodes get to take this one's last words. */
const FAREWELL_MS = 1000;

export interface NodeFailure {
  node: number;
  /** Absent when the node failed as a whole. */
  rank?: number;
  message: string;
}

interface NodeEvents {
  failed: [failure: NodeFailure];
  /** Another node has been told to stop. */
  leaving: [node: number];
  /** Node 0 has shut down in good order. */
  stopped: [];
  /** Something that `share` or `close` may be waiting for has happened. */
  news: [];
}

/** The other nodes, from this one's main thread. Every node runs the same start-up, and they meet at each `share`. */
export class Nodes extends EventEmitter<NodeEvents> {
  private readonly thread: Worker;
  /** What each node has shared and this one has not yet taken. */
  private readonly shared: unknown[][];
  private state: "joining" | "joined" | "closed" = "joining";
  /** After the first failure or the stop, the end of a connection is no news. */
  private ended = false;

  constructor(
    readonly settings: NodeSettings,
    private readonly logger: Logger,
  ) {
    super();
    const { node, count, address, port } = settings;
    this.shared = Array.from({ length: count }, () => []);
    logger.info(
      node === 0 ? `Waiting at ${address}:${port} for the other nodes` : `Joining node 0 at ${address}:${port}`,
    );
    this.thread = new Worker(new URL("../../../dist/ranks/nodes/link-thread.js", import.meta.url), {
      workerData: settings,
    })
      .on("message", (event: LinkEvent) => this.observe(event))
      .on("error", ({ message }) => this.hear({ kind: "failed", node, message: `its link broke: ${message}` }));
  }

  /** Every node's value, in node order, as JSON leaves it. Never settles if a node fails first. */
  async share<T>(value: T): Promise<T[]> {
    const { node } = this.settings;
    await this.until(() => this.state === "joined");
    this.send({ kind: "share", node, value });
    this.shared[node].push(JSON.parse(JSON.stringify(value)));
    await this.until(() => this.shared.every((values) => values.length > 0));
    return this.shared.map((values) => values.shift() as T);
  }

  /** Takes over a socket, and connects it to the one that another node gives the same name. */
  attach(name: string, descriptor: number): void {
    this.command({ kind: "attach", name, descriptor });
  }

  /** On node 0: a port whose steps go to every other node. */
  sendSteps(): MessagePort {
    const { port1, port2: port } = new MessageChannel();
    this.thread.postMessage({ kind: "sendSteps", port } satisfies LinkCommand, [port]);
    return port1;
  }

  receiveSteps(control: Int32Array, steps: Int32Array[]): void {
    this.command({ kind: "receiveSteps", control, steps });
  }

  askToStop(): void {
    this.send({ kind: "leaving", node: this.settings.node });
  }

  /** Tells the others, unless the failure is theirs or a consequence of theirs. */
  fail(message: string, rank?: number): void {
    if (this.end()) this.send({ kind: "failed", node: this.settings.node, rank, message });
  }

  async close(): Promise<void> {
    if (this.end()) this.send({ kind: "stopped", node: this.settings.node });
    this.command({ kind: "close" });
    await Promise.race([this.until(() => this.state === "closed"), setTimeout(FAREWELL_MS)]);
    await this.thread.terminate();
  }

  /** Returns whether this is the first end. */
  private end(): boolean {
    const first = !this.ended;
    this.ended = true;
    return first;
  }

  private observe(event: LinkEvent): void {
    if (event.kind === "message") this.hear(event.message);
    else if (event.kind === "warning") this.logger.warn(event.text);
    else if (event.kind === "refused") this.emit("failed", { node: this.settings.node, message: event.text });
    else this.state = event.kind;
    this.emit("news");
  }

  private hear(message: NodeMessage): void {
    if (message.kind === "share") this.shared[message.node].push(message.value);
    else if (message.kind === "leaving") this.emit("leaving", message.node);
    else if (!this.end()) return;
    else if (message.kind === "failed") this.emit("failed", message);
    else this.emit("stopped");
  }

  private async until(done: () => boolean): Promise<void> {
    while (!done()) await once(this, "news");
  }

  private send(message: NodeMessage): void {
    this.command({ kind: "send", message });
  }

  private command(command: LinkCommand): void {
    this.thread.postMessage(command);
  }
}
