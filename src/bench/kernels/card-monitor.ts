import { spawn } from "node:child_process";
import { createInterface } from "node:readline";
import { setTimeout } from "node:timers/promises";

export interface CardState {
  watts?: number;
  megahertz?: number;
}

export interface CardMonitor {
  /** The newest reading. It is empty without nvidia-smi. */
  read(): Promise<CardState>;
  stop(): void;
}

/** Watches the first card that CUDA sees. */
export function monitorCard(): CardMonitor {
  const card = process.env.CUDA_VISIBLE_DEVICES?.split(",")[0] || "0";
  const query = [`--id=${card}`, "--query-gpu=power.draw,clocks.sm", "--format=csv,noheader,nounits", "--loop-ms=50"];
  const child = spawn("nvidia-smi", query, { stdio: ["ignore", "pipe", "ignore"] });
  let state: CardState = {};
  child.on("error", (error) => console.error(`No power or clock readings: ${error.message}`));
  createInterface({ input: child.stdout }).on("line", (line) => {
    const [watts, megahertz] = line.split(",").map((field) => Number(field) || undefined);
    state = { watts, megahertz };
  });
  return {
    async read(): Promise<CardState> {
      // Timing blocks this thread, so readings wait in the pipe until the event loop has turned.
      await setTimeout(2);
      return state;
    },
    stop: () => child.kill(),
  };
}
