/** The thread that talks to other nodes, so that neither steps nor heartbeats wait for the HTTP thread. */

import { once } from "node:events";
import { Socket } from "node:net";
import { type MessagePort, parentPort, workerData } from "node:worker_threads";
import { publishStep } from "../step-channel.js";
import type { Connection } from "./connection.js";
import { Hub } from "./hub.js";
import type { LinkCommand, LinkEvent, NodeMessage, NodeSettings } from "./protocol.js";
import { Spoke } from "./spoke.js";

const settings: NodeSettings = workerData;
const port = parentPort as MessagePort;
const tell = (event: LinkEvent): void => port.postMessage(event);
const closings: Promise<unknown>[] = [];

function broadcast(message: NodeMessage, except?: Connection): void {
  for (const connection of link.connections) if (connection !== except) connection.send(message);
}

/** Node 0 holds back what it hears until all have joined, so that none misses it. Only a failure cannot wait. */
function listenTo(node: number, connection: Connection): void {
  const heard = async (message: NodeMessage): Promise<void> => {
    if (message.kind !== "failed") await joining;
    broadcast(message, connection);
    tell({ kind: "message", message });
  };
  connection.on("message", heard);
  connection.on("closed", (reason) => heard({ kind: "failed", node, message: `node ${node} was lost: ${reason}` }));
  closings.push(once(connection, "closed"));
}

async function obey(command: LinkCommand): Promise<void> {
  switch (command.kind) {
    case "send":
      return broadcast(command.message);
    case "attach":
      return link.attach(command.name, new Socket({ fd: command.descriptor }));
    case "sendSteps":
      command.port.on("message", (step: Int32Array) => {
        for (const connection of link.connections) connection.sendStep(step);
      });
      return;
    case "receiveSteps":
      link.connections[0].on("step", (step) => publishStep(command.control, command.steps, step));
      return;
    case "close":
      for (const connection of link.connections) connection.end();
      await Promise.all(closings);
      return tell({ kind: "closed" });
  }
}

const link =
  settings.node === 0
    ? new Hub(settings, listenTo, (text) => tell({ kind: "warning", text }))
    : new Spoke(settings, listenTo);
port.on("message", obey);
const joining = link.open().then(
  () => tell({ kind: "joined" }),
  ({ message }: Error) => tell({ kind: "refused", text: message }),
);
