import { listFiles, modelInfo } from "@huggingface/hub";
import { EnvHttpProxyAgent, fetch, type RequestInit, type Response } from "undici";
import { UserError } from "../../errors.js";
import { isCommit } from "./cache.js";
import type { HubSettings } from "./settings.js";

export interface RemoteFile {
  name: string;
  size: number;
  /** SHA-256 of the contents for a large file, and git's blob id otherwise. */
  hash: string;
}

export interface Listing {
  commit: string;
  files: Map<string, RemoteFile>;
}

/** The hub counts requests in windows of this length. */
const RATE_WINDOW_SECONDS = 300;

export class RateLimitError extends Error {
  /** Until the window ends: the hub says so as `t` in `RateLimit`, and mirrors in `Retry-After`. */
  readonly seconds: number;

  constructor(headers: Response["headers"]) {
    const given = /\bt=(\d+)/.exec(headers.get("ratelimit") ?? "")?.[1] ?? headers.get("retry-after");
    const seconds = Math.min(Number(given) || 0, RATE_WINDOW_SECONDS);
    super(
      `HTTP 429: too many requests. Wait ${seconds ? `${seconds} s` : "a few minutes"}, or set HF_TOKEN for a higher limit`,
    );
    this.seconds = seconds;
  }
}

/** One repository on the hub. A refusal is a UserError; any other error may pass if the request is repeated. */
export class HubClient {
  private readonly dispatcher: EnvHttpProxyAgent;

  constructor(
    private readonly settings: HubSettings,
    readonly repo: string,
    private readonly revision: string,
  ) {
    this.dispatcher = new EnvHttpProxyAgent({
      headersTimeout: settings.stallTimeoutMs,
      bodyTimeout: settings.stallTimeoutMs,
    });
  }

  async list(signal: AbortSignal): Promise<Listing> {
    const { repo, revision } = this;
    const request = (url: string, init: RequestInit): Promise<Response> => this.request(url, { ...init, signal });
    const transport = { hubUrl: this.settings.endpoint, fetch: request as unknown as typeof globalThis.fetch };
    const commit = isCommit(revision)
      ? revision
      : (await modelInfo({ name: repo, revision, additionalFields: ["sha"], ...transport })).sha;
    if (!isCommit(commit)) throw new UserError(`The hub gave no commit for revision "${revision}" of ${repo}.`);
    const files = new Map<string, RemoteFile>();
    const entries = listFiles({ repo: { type: "model", name: repo }, revision: commit, recursive: true, ...transport });
    for await (const { type, path, size, oid, lfs } of entries) {
      if (type === "file") files.set(path, { name: path, size: lfs?.size ?? size, hash: lfs?.oid ?? oid ?? "" });
    }
    return { commit, files };
  }

  /** Plain HTTP, never Xet. The status is 206 if the reply starts at `offset`, and 200 if it holds the whole file. */
  open(commit: string, name: string, offset: number, signal: AbortSignal): Promise<Response> {
    const path = name.split("/").map(encodeURIComponent).join("/");
    return this.request(`${this.settings.endpoint}/${this.repo}/resolve/${commit}/${path}`, {
      headers: { "accept-encoding": "identity", ...(offset > 0 && { range: `bytes=${offset}-` }) },
      signal,
    });
  }

  close(): Promise<void> {
    return this.dispatcher.destroy();
  }

  /** The token goes to the endpoint's origin alone: fetch drops it when a redirect leaves that origin. */
  private async request(url: string, init: RequestInit): Promise<Response> {
    const { endpoint, token } = this.settings;
    const authorized = token !== undefined && new URL(url).origin === new URL(endpoint).origin;
    const response = await fetch(url, {
      ...init,
      headers: { ...init.headers, "user-agent": "octavo", ...(authorized && { authorization: `Bearer ${token}` }) },
      dispatcher: this.dispatcher,
    });
    if (response.ok) return response;
    await response.body?.cancel();
    throw this.explain(response);
  }

  private explain({ status, headers }: Response): Error {
    const { repo, revision, settings } = this;
    const code = headers.get("x-error-code");
    const access = settings.token ? "use a token that has access" : "set HF_TOKEN";
    if (code === "GatedRepo") {
      return new UserError(`${repo} is gated. Accept its terms at ${settings.endpoint}/${repo}, and ${access}.`);
    }
    if (code === "RevisionNotFound") return new UserError(`${repo} has no branch, tag or commit "${revision}".`);
    if (code !== "EntryNotFound" && [401, 403, 404].includes(status)) {
      return new UserError(
        `${repo} is neither a folder here nor a model that ${settings.endpoint} will serve (HTTP ${status}). ` +
          `Check the spelling; if the model is private, ${access}.`,
      );
    }
    if (status === 429) return new RateLimitError(headers);
    const message = `${settings.endpoint} answered HTTP ${status} for ${repo}`;
    return status >= 500 || status === 408 ? new Error(message) : new UserError(`${message}.`);
  }
}
