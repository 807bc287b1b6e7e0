import { existsSync } from "node:fs";
import { stat } from "node:fs/promises";
import { join, resolve } from "node:path";
import type { Logger } from "pino";
import { UserError } from "../../errors.js";
import { listWeightFiles } from "../folder.js";
import { RepoCache } from "./cache.js";
import { type HubSettings, readHubSettings } from "./settings.js";

export interface ResolveOptions {
  /** A branch, tag or commit; `main` if absent. */
  revision?: string;
  /** Replaces the cache folder that the HF_* variables give. */
  downloadDir?: string;
  /** False fetches only the config and the tokenizer. */
  weights: boolean;
  logger: Pick<Logger, "info" | "warn">;
  /** Called once a download's folder holds config.json. If it rejects, nothing more is fetched. */
  checkConfig?(folder: string): Promise<unknown>;
}

const HUB_ID = /^(?!.*--)\w[\w.-]*(\/\w[\w.-]*)?$/;
const LOCAL_FOLDER_HINT = "To serve a model that is on this machine, name its folder: octavo serve /path/to/model";
/** With a copy in the cache, the hub has this long to tell of a newer one. */
const UPDATE_CHECK_MS = 1500;

/** The revision's snapshot, if the cache holds enough of it to serve. */
async function findCached(cache: RepoCache, revision: string, weights: boolean): Promise<string | undefined> {
  const commit = await cache.readRef(revision);
  if (commit === undefined) return undefined;
  const folder = cache.snapshotFolder(commit);
  const weightFiles = weights ? await listWeightFiles(folder).catch(() => undefined) : [];
  const whole = weightFiles && ["config.json", ...weightFiles].every((name) => existsSync(join(folder, name)));
  return whole ? folder : undefined;
}

function describeFailure(error: NodeJS.ErrnoException, repo: string, settings: HubSettings): string {
  if (error instanceof UserError) return error.message;
  if (error.syscall) {
    return (
      `Could not write ${repo} to ${settings.cacheFolder} (${error.message}). ` +
      "The download resumes at the next start; HF_HOME or --download-dir picks another folder."
    );
  }
  const cause = (error.cause instanceof Error && error.cause.message) || error.message;
  return `Could not get ${repo} from ${settings.endpoint} (${cause}). ${LOCAL_FOLDER_HINT}`;
}

async function resolveRepo(repo: string, options: ResolveOptions): Promise<string> {
  const { revision = "main", weights, logger, checkConfig } = options;
  const settings = await readHubSettings(options.downloadDir);
  const cache = new RepoCache(settings.cacheFolder, repo);
  const cached = await findCached(cache, revision, weights);
  if (settings.offline) {
    if (cached) return cached;
    throw new UserError(
      `Offline mode (HF_HUB_OFFLINE) is on, and ${settings.cacheFolder} holds no whole copy of ${repo} ` +
        `at revision "${revision}". ${LOCAL_FOLDER_HINT}`,
    );
  }

  // Imported late, so that a start from a folder does not pay for the HTTP client.
  const [{ HubClient }, { fillSnapshot }] = await Promise.all([import("./client.js"), import("./snapshot.js")]);
  const client = new HubClient(settings, repo, revision);
  try {
    const listing = await client.list(AbortSignal.timeout(cached ? UPDATE_CHECK_MS : settings.listingTimeoutMs));
    await fillSnapshot({ client, cache, listing, logger, checkConfig }, weights);
    // Last, so that an interrupted update leaves the branch on its old, whole snapshot.
    await cache.writeRef(revision, listing.commit);
    return cache.snapshotFolder(listing.commit);
  } catch (error) {
    if (!cached) throw new UserError(describeFailure(error as Error, repo, settings), { cause: error });
    logger.warn(`Using the cached copy of ${repo}, which could not be updated: ${(error as Error).message}`);
    return cached;
  } finally {
    await client.close();
  }
}

/** The folder that holds `model`, which is either that folder or a hub id to download into the standard cache. */
export async function resolveModelFolder(model: string, options: ResolveOptions): Promise<string> {
  const local = await stat(model).catch(() => undefined);
  if (local?.isDirectory()) return resolve(model);
  if (local) throw new UserError(`${model} is a file. Name the folder that holds the model's config.json.`);
  if (!HUB_ID.test(model))
    throw new UserError(`There is no folder ${model}, and it is not a hub id (OWNER/NAME). Check the path.`);
  return resolveRepo(model, options);
}
