/** The one long task of a rank's piscina pool. */

import { on } from "node:events";
import type { MessagePort } from "node:worker_threads";
import { UserError } from "../errors.js";
import { abortRanks } from "./control.js";
import { Rank } from "./rank.js";
import type { RankPlace } from "./topology.js";

export interface RankTask {
  place: RankPlace;
  control: Int32Array;
  port: MessagePort;
}

export type RankMethod = Exclude<keyof Rank, "close">;

/** A null in place of a call ends the task. */
export type RankCall = { method: RankMethod; args: unknown[] } | null;

export interface RankFault {
  message: string;
  /** Absent when the message says all that the operator needs. */
  stack?: string;
}

export type RankMessage =
  | { kind: "result"; value: unknown }
  | { kind: "progress"; fraction: number }
  | { kind: "fault"; fault: RankFault }
  | { kind: "closing" };

function describe(error: unknown): RankFault {
  if (!(error instanceof Error)) return { message: String(error) };
  return { message: error.message, stack: error instanceof UserError ? undefined : error.stack };
}

export default async function runRank({ place, control, port }: RankTask): Promise<void> {
  const send = (message: RankMessage): void => port.postMessage(message);
  // The blame is taken before the device closes, because closing it can make the other ranks fail too.
  const fail = (fault: RankFault): void => {
    if (abortRanks(control)) send({ kind: "fault", fault });
  };
  process.once("exit", (code) => fail({ message: `its thread exited with code ${code}` }));
  const rank = new Rank(place, control, (fraction) => send({ kind: "progress", fraction }));
  try {
    for await (const [call] of on(port, "message") as AsyncIterable<[RankCall]>) {
      if (!call) break;
      send({ kind: "result", value: await Reflect.apply(rank[call.method], rank, call.args) });
    }
  } catch (error) {
    fail(describe(error));
  } finally {
    send({ kind: "closing" });
    rank.close();
  }
}
