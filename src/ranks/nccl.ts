import { spawnSync } from "node:child_process";
import { existsSync, mkdtempSync, rmSync } from "node:fs";
import { copyFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { UserError } from "../errors.js";
import type { DeviceOptions } from "../program/addon.js";
import type { NodeSettings } from "./nodes/protocol.js";

const LIBRARY = "libnccl.so.2";

/** Ranks on one card talk through loopback sockets, all connected before the first step. */
const SHARED_CARD_ENVIRONMENT = { NCCL_SOCKET_IFNAME: "lo", NCCL_IB_DISABLE: "1", NCCL_RUNTIME_CONNECT: "0" };

const LOOPBACK = /^(localhost|127\.[\d.]+|::1)$/;

export interface NcclSetup {
  ranks: (Pick<DeviceOptions, "ncclHostId"> & { ncclLibrary: string })[];
  /** Call once every rank has opened its library. */
  removeCopies(): void;
}

/** On the main thread: a worker's process.env is a copy, which native code does not see. */
function setDefaults(environment: Record<string, string>): void {
  for (const [name, value] of Object.entries(environment)) process.env[name] ??= value;
}

function findLibrary(): string {
  const { OCTAVO_NCCL_LIBRARY: named, LD_LIBRARY_PATH: folders = "" } = process.env;
  const listed = (): string[] => {
    const { stdout } = spawnSync("/sbin/ldconfig", ["-p"], { encoding: "utf8" });
    return stdout?.match(/\/\S*libnccl\.so\.2$/gm) ?? [];
  };
  const onPath = folders.split(":").flatMap((folder) => (folder ? join(folder, LIBRARY) : []));
  const candidates = named ? [named] : [...onPath, ...listed()];
  const path = candidates.find((candidate) => existsSync(candidate));
  if (!path)
    throw new UserError(`Cannot find ${named || LIBRARY}. Set OCTAVO_NCCL_LIBRARY to the NCCL library's path.`);
  return path;
}

/**
 * NCCL refuses two ranks on one card unless they seem to be on different hosts, and it works out the host once for
 * each loaded library. So where a card is named twice, each rank opens a copy of the file.
 */
export async function setUpNccl(cards: readonly number[], nodes?: NodeSettings): Promise<NcclSetup> {
  // Nodes that meet on loopback are processes of one machine, and may have the same card.
  if (nodes && LOOPBACK.test(nodes.address)) {
    setDefaults({ ...SHARED_CARD_ENVIRONMENT, NCCL_HOSTID: `octavo-node-${nodes.node}` });
  }
  if (new Set(cards).size === cards.length) {
    return {
      ranks: cards.map(() => ({ ncclLibrary: process.env.OCTAVO_NCCL_LIBRARY || LIBRARY })),
      removeCopies(): void {},
    };
  }
  const library = findLibrary();
  setDefaults(SHARED_CARD_ENVIRONMENT);
  const folder = mkdtempSync(join(tmpdir(), "octavo-nccl-"));
  const removeCopies = (): void => rmSync(folder, { recursive: true, force: true });
  process.prependOnceListener("exit", removeCopies);
  const ranks = cards.map((_, rank) => ({
    ncclLibrary: join(folder, `rank-${rank}-${LIBRARY}`),
    ncclHostId: `octavo-${process.pid}-${rank}`,
  }));
  await Promise.all(ranks.map(({ ncclLibrary }) => copyFile(library, ncclLibrary)));
  return { ranks, removeCopies };
}
