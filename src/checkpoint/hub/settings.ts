import { readFile } from "node:fs/promises";
import { homedir } from "node:os";
import { join, resolve } from "node:path";

export interface HubSettings {
  /** With no trailing slash. */
  endpoint: string;
  token?: string;
  cacheFolder: string;
  offline: boolean;
  listingTimeoutMs: number;
  /** How long a transfer may be silent. */
  stallTimeoutMs: number;
}

const LONGEST_TIMER_MS = 2 ** 31 - 1;

function expandHome(path: string): string {
  return resolve(path.replace(/^~(?=\/|$)/, homedir()));
}

function isOn(value: string | undefined): boolean {
  return /^(1|on|yes|true)$/i.test(value ?? "");
}

function timeoutMs(seconds: string | undefined): number {
  return Math.min(Math.ceil((Number(seconds) > 0 ? Number(seconds) : 10) * 1000), LONGEST_TIMER_MS);
}

/** The variables of the Python client, with its order of precedence. An empty variable counts as unset. */
export async function readHubSettings(downloadDir?: string): Promise<HubSettings> {
  const { env } = process;
  const home = expandHome(env.HF_HOME || join(env.XDG_CACHE_HOME || "~/.cache", "huggingface"));
  const token =
    env.HF_TOKEN ||
    env.HUGGING_FACE_HUB_TOKEN ||
    (await readFile(expandHome(env.HF_TOKEN_PATH || join(home, "token")), "utf8").catch(() => ""));
  return {
    endpoint: (env.HF_ENDPOINT || "https://huggingface.co").replace(/\/+$/, ""),
    token: token.trim() || undefined,
    cacheFolder: expandHome(downloadDir || env.HF_HUB_CACHE || env.HUGGINGFACE_HUB_CACHE || join(home, "hub")),
    offline: isOn(env.HF_HUB_OFFLINE) || isOn(env.TRANSFORMERS_OFFLINE),
    listingTimeoutMs: timeoutMs(env.HF_HUB_ETAG_TIMEOUT),
    stallTimeoutMs: timeoutMs(env.HF_HUB_DOWNLOAD_TIMEOUT),
  };
}
