import { randomUUID } from "node:crypto";
import { mkdir, readFile, rename, rm, stat, symlink, writeFile } from "node:fs/promises";
import { dirname, join, relative } from "node:path";
import { UserError } from "../../errors.js";

export function isCommit(revision: string): boolean {
  return /^[0-9a-f]{40}$/.test(revision);
}

/** Follows links. Undefined if there is no such file. */
export async function fileSize(path: string): Promise<number | undefined> {
  return (await stat(path).catch(() => undefined))?.size;
}

/** Joins a name that came from the hub, which must stay below `folder`. */
function inside(folder: string, name: string): string {
  if (name.split("/").some((part) => /^\.{0,2}$|[\\\0]/.test(part))) {
    throw new UserError(`The name ${JSON.stringify(name)} would lead outside the model's folder.`);
  }
  return join(folder, name);
}

/** Readers take no lock, so an entry appears whole or not at all. */
async function replace(path: string, create: (temporary: string) => Promise<void>): Promise<void> {
  await mkdir(dirname(path), { recursive: true });
  const temporary = `${path}.${randomUUID()}.tmp`;
  try {
    await create(temporary);
    await rename(temporary, path);
  } finally {
    await rm(temporary, { force: true });
  }
}

/** One model in the Python client's layout: blobs named by hash, a folder of links a commit, a file a branch. */
export class RepoCache {
  private readonly folder: string;
  private readonly lockFolder: string;

  constructor(cacheFolder: string, repo: string) {
    const name = `models--${repo.replace("/", "--")}`;
    this.folder = join(cacheFolder, name);
    this.lockFolder = join(cacheFolder, ".locks", name);
  }

  blobPath(hash: string): string {
    return inside(join(this.folder, "blobs"), hash);
  }

  lockPath(hash: string): string {
    return inside(this.lockFolder, `${hash}.lock`);
  }

  snapshotFolder(commit: string): string {
    return inside(join(this.folder, "snapshots"), commit);
  }

  filePath(commit: string, name: string): string {
    return inside(this.snapshotFolder(commit), name);
  }

  async link(commit: string, name: string, hash: string): Promise<void> {
    const path = this.filePath(commit, name);
    await replace(path, (temporary) => symlink(relative(dirname(path), this.blobPath(hash)), temporary));
  }

  /** The commit that a branch or tag pointed to at its last download. */
  async readRef(revision: string): Promise<string | undefined> {
    if (isCommit(revision)) return revision;
    const commit = (await readFile(this.refPath(revision), "utf8").catch(() => "")).trim();
    return isCommit(commit) ? commit : undefined;
  }

  async writeRef(revision: string, commit: string): Promise<void> {
    if ((await this.readRef(revision)) === commit) return;
    await replace(this.refPath(revision), (temporary) => writeFile(temporary, commit));
  }

  private refPath(revision: string): string {
    return inside(join(this.folder, "refs"), revision);
  }
}
