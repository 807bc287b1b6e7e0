import { existsSync, readFileSync } from "node:fs";
import { availableParallelism, freemem, totalmem } from "node:os";
import { join } from "node:path";

/** The files that hold a container's CPU quota and then its period, under cgroup v2 and v1. */
const QUOTA_FILES = [["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]];

/** Node 20 counts the cores that the process may run on, and ignores a quota. Threads beyond it get throttled. */
export function availableCores(cgroupFolder = "/sys/fs/cgroup"): number {
  const files = QUOTA_FILES.map((names) => names.map((name) => join(cgroupFolder, name))).find((paths) =>
    paths.every(existsSync),
  );
  const [quota, period] = (files ?? []).flatMap((path) => readFileSync(path, "utf8").trim().split(" ")).map(Number);
  return Math.min(availableParallelism(), quota > 0 ? Math.max(1, Math.floor(quota / period)) : Infinity);
}

export function totalMemoryBytes(): number {
  return Math.min(totalmem(), process.constrainedMemory() || Infinity);
}

/** Not `process.availableMemory`, which counts the checkpoint's pages in the page cache against a cgroup's limit. */
export function availableMemoryBytes(): number {
  return Math.min(freemem(), (process.constrainedMemory() || Infinity) - process.memoryUsage.rss());
}
