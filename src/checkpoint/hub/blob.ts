import { createHash } from "node:crypto";
import { constants, createReadStream } from "node:fs";
import { mkdir, open, rename, rm } from "node:fs/promises";
import { dirname } from "node:path";
import { pipeline } from "node:stream/promises";
import { setTimeout as sleep } from "node:timers/promises";
import type { Response } from "undici";
import { UserError } from "../../errors.js";
import { fileSize } from "./cache.js";
import { RateLimitError, type RemoteFile } from "./client.js";

export interface BlobTransfer {
  file: RemoteFile;
  /** Where the verified file goes. */
  path: string;
  open(offset: number): Promise<Response>;
  onProgress(bytes: number): void;
  /** The hub has asked for a wait. */
  onPause(seconds: number): void;
  signal: AbortSignal;
}

const BUFFER_BYTES = 2 ** 22;
/** The pauses after attempts in a row that gained nothing. */
const RETRY_DELAYS_MS = [100, 500, 2000, 5000, 15_000];

/** Hashes what is on the disk, not what arrived, so that resumed bytes are checked too. */
async function matchesHash(path: string, { hash, size }: RemoteFile): Promise<boolean> {
  const digest = hash.length === 64 ? createHash("sha256") : createHash("sha1").update(`blob ${size}\0`);
  for await (const chunk of createReadStream(path, { highWaterMark: BUFFER_BYTES })) digest.update(chunk);
  return digest.digest("hex") === hash;
}

async function receive(transfer: BlobTransfer, partial: string, offset: number): Promise<void> {
  const { file } = transfer;
  const response = await transfer.open(offset);
  let position = response.status === 206 ? offset : 0;
  // Writing by position keeps the file right even where two processes both get the lock.
  const handle = await open(partial, constants.O_WRONLY | constants.O_CREAT);
  const target = handle.createWriteStream({ start: position, highWaterMark: BUFFER_BYTES, flush: true });
  let failure: unknown;
  // What has arrived reaches the disk even if the reply then fails.
  async function* chunks(): AsyncGenerator<Uint8Array> {
    try {
      for await (const chunk of response.body ?? []) {
        position += chunk.length;
        if (position > file.size) {
          throw new UserError(`The hub sent more than the ${file.size} bytes that it lists for ${file.name}.`);
        }
        yield chunk;
        transfer.onProgress(position);
      }
    } catch (error) {
      failure = error;
    }
  }
  await pipeline(chunks, target);
  if (failure) throw failure;
  if (position < file.size) throw new Error(`${file.name} ended after ${position} of ${file.size} bytes`);
}

/** Errors of the disk carry a system call; those of the network arrive wrapped by fetch. */
function mayPass(error: unknown): boolean {
  return error instanceof Error && !(error instanceof UserError) && !("syscall" in error);
}

async function complete(transfer: BlobTransfer, partial: string): Promise<void> {
  let failures = 0;
  for (let size = await fileSize(partial); size === undefined || size < transfer.file.size; ) {
    const offset = size ?? 0;
    try {
      return await receive(transfer, partial, offset);
    } catch (error) {
      size = await fileSize(partial);
      if ((size ?? 0) > offset) failures = 0;
      if (!mayPass(error) || failures === RETRY_DELAYS_MS.length) throw error;
      const askedMs = error instanceof RateLimitError ? 1000 * error.seconds : 0;
      if (askedMs > 0) transfer.onPause(askedMs / 1000);
      await sleep(Math.max(askedMs, RETRY_DELAYS_MS[failures++]), undefined, { signal: transfer.signal });
    }
  }
}

/** Bytes gather in `path`.incomplete, from which a later run resumes, and take the real name only once verified. */
export async function downloadBlob(transfer: BlobTransfer): Promise<void> {
  const partial = `${transfer.path}.incomplete`;
  await mkdir(dirname(partial), { recursive: true });
  const resumed = (await fileSize(partial)) !== undefined;
  await complete(transfer, partial);
  if (await matchesHash(partial, transfer.file)) return rename(partial, transfer.path);
  await rm(partial);
  if (resumed) return downloadBlob(transfer);
  throw new UserError(`${transfer.file.name} arrived damaged: its hash is not the one that the hub lists. Try again.`);
}
