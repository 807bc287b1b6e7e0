import type { Duplex } from "node:stream";
import type { MessagePort } from "node:worker_threads";
import type { Connection } from "./connection.js";

/** Where this node stands among the others, and how it finds them. */
export interface NodeSettings {
  count: number;
  node: number;
  /** Node 0's. */
  address: string;
  port: number;
  secret: string;
  joinTimeoutSeconds: number;
}

/** Each goes to every other node, through node 0. `node` is the one that it is from or about. */
export type NodeMessage = { node: number } & (
  | { kind: "share"; value: unknown }
  | { kind: "failed"; rank?: number; message: string }
  /** It got a signal, and goes on working until node 0 has stopped. */
  | { kind: "leaving" }
  | { kind: "stopped" }
);

/** What a node is to the thread that talks to the others: node 0's hub, or any other's spoke. */
export interface Link {
  connections: Connection[];
  /** Connects a socket to the one that some other node attaches under the same name. */
  attach(name: string, socket: Duplex): void;
}

export type LinkCommand =
  | { kind: "send"; message: NodeMessage }
  | { kind: "attach"; name: string; descriptor: number }
  /** Node 0: send on each step that arrives at the port. */
  | { kind: "sendSteps"; port: MessagePort }
  /** Other nodes: publish each step that arrives to this node's ranks. */
  | { kind: "receiveSteps"; control: Int32Array; steps: Int32Array[] }
  | { kind: "close" };

export type LinkEvent =
  | { kind: "joined" }
  | { kind: "refused"; text: string }
  | { kind: "warning"; text: string }
  | { kind: "message"; message: NodeMessage }
  | { kind: "closed" };

export const JOIN_PATH = "/join";
/** The joining node's rank and its count of nodes, and the reason that it is refused. */
export const NODE_HEADER = "octavo-node";
export const COUNT_HEADER = "octavo-nodes";
export const REFUSAL_HEADER = "octavo-refusal";
