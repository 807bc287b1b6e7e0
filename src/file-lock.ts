import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdir, open } from "node:fs/promises";
import { dirname } from "node:path";

/**
 * Runs `work` while holding flock(2) on `path`, which the kernel releases even if this process is killed.
 * Node has no such call, so flock(1) takes the lock on a descriptor that stays open here. Some network file
 * systems grant every caller the lock and some hosts lack the command: it saves repeated work, and no more.
 */
export async function withFileLock<T>(path: string, work: () => Promise<T>, signal?: AbortSignal): Promise<T> {
  await mkdir(dirname(path), { recursive: true });
  const file = await open(path, "a");
  try {
    const locker = spawn("flock", ["3"], { stdio: ["ignore", "ignore", "ignore", file.fd], signal });
    await once(locker, "exit").catch(() => signal?.throwIfAborted());
    return await work();
  } finally {
    await file.close();
  }
}
