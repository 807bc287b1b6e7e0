import { randomBytes } from "node:crypto";
import { rmSync } from "node:fs";
import { lstat, mkdir, rename } from "node:fs/promises";
import { constants } from "node:os";
import { dirname, resolve } from "node:path";
import { UserError } from "../errors.js";

const STOP_SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP"] as const;

async function refuseExisting(path: string): Promise<void> {
  if (await lstat(path).catch(() => undefined)) {
    throw new UserError(`${path} exists, and nothing is overwritten. Name a new folder, or remove that one.`);
  }
}

/**
 * Has `fill` write into a folder beside `destination`, which takes that name only once it is whole. A failure or a
 * signal leaves nothing behind.
 */
export async function publishFolder<T>(destination: string, fill: (folder: string) => Promise<T>): Promise<T> {
  const path = resolve(destination);
  await refuseExisting(path);
  const partial = `${path}.partial-${randomBytes(4).toString("hex")}`;
  const remove = (): void => rmSync(partial, { recursive: true, force: true, maxRetries: 3 });
  const onSignal = (signal: NodeJS.Signals): void => {
    remove();
    process.exit(128 + constants.signals[signal]);
  };
  let created = false;
  try {
    await mkdir(dirname(path), { recursive: true });
    for (const signal of STOP_SIGNALS) process.on(signal, onSignal);
    await mkdir(partial);
    created = true;
    const result = await fill(partial);
    // A rename cannot replace a file, or a folder that holds anything, even if one appears after this check.
    await refuseExisting(path);
    await rename(partial, path);
    return result;
  } catch (error) {
    if (created) remove();
    if (!(error as NodeJS.ErrnoException).syscall) throw error;
    throw new UserError(`Could not write ${path}: ${(error as Error).message}`, { cause: error });
  } finally {
    for (const signal of STOP_SIGNALS) process.off(signal, onSignal);
  }
}
