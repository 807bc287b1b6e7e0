import pLimit from "p-limit";
import type { Logger } from "pino";
import { UserError } from "../../errors.js";
import { withFileLock } from "../../file-lock.js";
import { formatBytes, startProgress } from "../../progress.js";
import { INDEX_FILE, listWeightFiles, QUANTIZATION_FILE, SINGLE_FILE } from "../folder.js";
import { downloadBlob } from "./blob.js";
import { fileSize, type RepoCache } from "./cache.js";
import type { HubClient, Listing, RemoteFile } from "./client.js";

export interface SnapshotJob {
  client: HubClient;
  cache: RepoCache;
  listing: Listing;
  logger: Pick<Logger, "info">;
  checkConfig?(folder: string): Promise<unknown>;
}

const PARALLEL_FILES = 8;
/** What the server reads besides the config and the weights, where a repository has it. */
const OPTIONAL_FILES = [
  "generation_config.json",
  "tokenizer.json",
  "tokenizer_config.json",
  "special_tokens_map.json",
  "chat_template.jinja",
];

async function downloadFile(
  { client, cache, listing: { commit }, logger }: SnapshotJob,
  file: RemoteFile,
  onProgress: (bytes: number) => void,
  signal: AbortSignal,
): Promise<void> {
  const path = cache.blobPath(file.hash);
  const fill = async (): Promise<void> => {
    // Another commit may share the blob, or another process may have fetched it while this one waited.
    if ((await fileSize(path)) === file.size) return;
    const open = (offset: number) => client.open(commit, file.name, offset, signal);
    const onPause = (seconds: number): void =>
      logger.info(`The hub's rate limit holds up ${file.name} for ${seconds} s`);
    await downloadBlob({ file, path, open, onProgress, onPause, signal });
  };
  await withFileLock(cache.lockPath(file.hash), fill, signal);
  await cache.link(commit, file.name, file.hash);
  onProgress(file.size);
}

async function downloadMissing(job: SnapshotJob, names: string[], what: string): Promise<void> {
  const { client, cache, listing, logger } = job;
  const missing: RemoteFile[] = [];
  for (const name of names) {
    const file = listing.files.get(name);
    const size = await fileSize(cache.filePath(listing.commit, name));
    if (!file) throw new UserError(`${client.repo} has no ${name}. Octavo serves transformers models in safetensors.`);
    if (size !== file.size) missing.push(file);
  }
  if (missing.length === 0) return;

  const total = missing.reduce((sum, file) => sum + file.size, 0);
  logger.info(`Downloading the ${what} of ${client.repo} (${formatBytes(total)})`);
  const progress = startProgress(logger, "Downloading", { total, unit: "bytes" });
  const received = missing.map(() => 0);
  const stop = new AbortController();
  await pLimit(PARALLEL_FILES).map(missing, (file, index) => {
    const onProgress = (bytes: number): void => {
      received[index] = bytes;
      progress.update(received.reduce((sum, count) => sum + count));
    };
    return downloadFile(job, file, onProgress, stop.signal).catch((error) => stop.abort(error));
  });
  progress.stop();
  stop.signal.throwIfAborted();
}

/** Fetches what the snapshot lacks. The config goes first, since a gated model lists its files but refuses them. */
export async function fillSnapshot(job: SnapshotJob, weights: boolean): Promise<void> {
  const { commit, files } = job.listing;
  await downloadMissing(job, ["config.json", ...(files.has(QUANTIZATION_FILE) ? [QUANTIZATION_FILE] : [])], "config");
  await job.checkConfig?.(job.cache.snapshotFolder(commit));
  const present = [...OPTIONAL_FILES, ...(weights ? [INDEX_FILE] : [])].filter((name) => files.has(name));
  await downloadMissing(job, present, "tokenizer");
  if (!weights) return;
  const names = files.has(INDEX_FILE) ? await listWeightFiles(job.cache.snapshotFolder(commit)) : [SINGLE_FILE];
  await downloadMissing(job, names, "weights");
}
