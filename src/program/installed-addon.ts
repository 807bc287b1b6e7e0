import { createHash } from "node:crypto";
import { existsSync, readdirSync, readFileSync, statSync } from "node:fs";
import { rename, rm } from "node:fs/promises";
import { homedir } from "node:os";
import { join, resolve } from "node:path";
import type { Logger } from "pino";
import { withFileLock } from "../file-lock.js";
import { addonPath } from "./addon.js";
import { buildAddon, SOURCE_FOLDER } from "./build-addon.js";

function sourceHash(): string {
  const hash = createHash("sha256");
  for (const name of readdirSync(SOURCE_FOLDER, { recursive: true, encoding: "utf8" }).sort()) {
    const path = join(SOURCE_FOLDER, name);
    if (statSync(path).isFile()) hash.update(name).update(readFileSync(path));
  }
  return hash.digest("hex").slice(0, 16);
}

/**
 * A copy installed by npm has no addon and may be read-only, so its first start builds one in the user's cache.
 * Call this before any worker starts: workers learn the path from the environment that they inherit.
 */
export async function ensureAddonBuilt(logger: Pick<Logger, "info">): Promise<void> {
  if (process.env.OCTAVO_ADDON || existsSync(addonPath())) return;
  const cache = process.env.XDG_CACHE_HOME || join(homedir(), ".cache");
  const path = resolve(cache, "octavo", `${process.platform}-${process.arch}-${sourceHash()}.node`);
  process.env.OCTAVO_ADDON = path;
  if (existsSync(path)) return;

  logger.info(`Building the native addon into ${path}. This happens once, and can take a few minutes.`);
  await withFileLock(`${path}.lock`, async () => {
    if (existsSync(path)) return;
    const folder = `${path}.build`;
    await rm(folder, { recursive: true, force: true });
    await buildAddon(folder, (line) => logger.info(line));
    await rename(join(folder, "octavo.node"), path);
    await rm(folder, { recursive: true });
  });
}
