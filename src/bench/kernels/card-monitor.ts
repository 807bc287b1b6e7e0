import { spawn } from "node:child_process";
import { createInterface } from "node:readline";
import { setTimeout } from "node:timers/promises";
import type { Column } from "../report.js";

export interface CardState {
  watts?: number;
  megahertz?: number;
  /** What keeps the clock below its highest. */
  throttledBy?: string[];
}

export const CARD_COLUMNS: Column<CardState>[] = [
  ["Watts", ({ watts }) => watts?.toFixed(0)],
  ["MHz", ({ megahertz }) => megahertz?.toFixed(0)],
  ["Throttled by", ({ throttledBy }) => throttledBy?.join(", ")],
];

/** Plain `power.draw` is an average over a second. */
const FIELDS = "power.draw.instant,clocks.sm,clocks_event_reasons.active";

/** NVML's bits for the reasons. */
const THROTTLES = {
  "set clocks": 0x2,
  "power cap": 0x4,
  hardware: 0x8,
  "sync boost": 0x10,
  heat: 0x60,
  "power brake": 0x80,
};

export interface CardMonitor {
  /** The newest reading. It is empty without nvidia-smi. */
  read(): Promise<CardState>;
  stop(): void;
}

/** Watches the first card that CUDA sees. */
export function monitorCard(): CardMonitor {
  const card = process.env.CUDA_VISIBLE_DEVICES?.split(",")[0] || "0";
  const query = [`--id=${card}`, `--query-gpu=${FIELDS}`, "--format=csv,noheader,nounits", "--loop-ms=50"];
  const child = spawn("nvidia-smi", query, { stdio: ["ignore", "pipe", "ignore"] });
  let state: CardState = {};
  child.on("error", (error) => console.error(`No power or clock readings: ${error.message}`));
  createInterface({ input: child.stdout }).on("line", (line) => {
    const [watts, megahertz, reasons = 0] = line.split(",").map((field) => Number(field) || undefined);
    const throttledBy = Object.entries(THROTTLES).flatMap(([name, bits]) => (reasons & bits ? [name] : []));
    state = { watts, megahertz, throttledBy };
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
