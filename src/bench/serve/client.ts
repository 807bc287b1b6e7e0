import { once } from "node:events";
import http, { type IncomingMessage } from "node:http";
import https from "node:https";
import { text } from "node:stream/consumers";
import { finished } from "node:stream/promises";
import { UserError } from "../../errors.js";

/** Times are in milliseconds on the clock of performance.now(). */
export interface StreamTiming {
  sentAt: number;
  /** When each chunk with a choice arrived. Not empty. */
  arrivals: number[];
  outputTokens: number;
}

interface CompletionChunk {
  choices?: unknown[];
  usage?: { completion_tokens: number } | null;
  error?: unknown;
}

export interface ServerOptions {
  url: string;
  apiKey?: string;
}

/** A reply with an error status. */
export class Refusal extends Error {}

const SILENCE_LIMIT_MS = 600_000;

/** Streams from an OpenAI-style server over kept-alive node:http sockets, which cost far less a chunk than fetch. */
export class CompletionClient {
  readonly root: string;
  private readonly transport: typeof http | typeof https;
  private readonly agent: http.Agent;
  private readonly headers: http.OutgoingHttpHeaders;

  constructor(url: string, apiKey?: string) {
    this.root = url.replace(/(\/v1)?\/*$/, "");
    this.transport = url.startsWith("https:") ? https : http;
    this.agent = new this.transport.Agent({ keepAlive: true, maxFreeSockets: Number.POSITIVE_INFINITY });
    this.headers = { "content-type": "application/json", ...(apiKey && { authorization: `Bearer ${apiKey}` }) };
  }

  async firstModel(): Promise<string> {
    return JSON.parse(await text(await this.send("/v1/models"))).data[0].id;
  }

  /** Each Prometheus series, summed over its labels. */
  async metrics(): Promise<Map<string, number>> {
    const sums = new Map<string, number>();
    for (const [, name, value] of (await text(await this.send("/metrics"))).matchAll(/^([\w:]+)(?:{.*})? (\S+)/gm)) {
      sums.set(name, (sums.get(name) ?? 0) + Number(value));
    }
    return sums;
  }

  async complete(body: Buffer): Promise<StreamTiming> {
    const timing: StreamTiming = { sentAt: performance.now(), arrivals: [], outputTokens: 0 };
    const response = await this.send("/v1/completions", body);
    let unfinishedLine = "";
    response.setEncoding("utf8").on("data", (data: string) => {
      const now = performance.now();
      const lines = (unfinishedLine + data).split("\n");
      unfinishedLine = lines.pop() ?? "";
      try {
        for (const line of lines) record(line, now, timing);
      } catch (error) {
        response.destroy(error as Error);
      }
    });
    await finished(response);
    if (timing.arrivals.length === 0 || !(timing.outputTokens > 0)) {
      throw new Error("a stream ended without tokens and their count in `usage`");
    }
    return timing;
  }

  /** Also ends the streams that are still open. */
  close(): void {
    this.agent.destroy();
  }

  /** Resolves at the reply's headers. */
  async send(path: string, body?: Buffer): Promise<IncomingMessage> {
    const { agent, headers } = this;
    const method = body ? "POST" : "GET";
    const request = this.transport.request(this.root + path, { method, agent, headers, timeout: SILENCE_LIMIT_MS });
    request.on("timeout", () => request.destroy(new Error(`no data came for ${SILENCE_LIMIT_MS / 1000} s`)));
    const [response] = (await once(request.end(body), "response")) as [IncomingMessage];
    // From here on the response reports a broken connection as well.
    request.on("error", () => {});
    if (response.statusCode === 200) return response;
    throw new Refusal(`HTTP ${response.statusCode} from ${path}: ${(await text(response)).slice(0, 500)}`);
  }
}

/** Any failure of `work` becomes a message for the user. */
export async function withClient(
  { url, apiKey }: ServerOptions,
  work: (client: CompletionClient) => Promise<void>,
): Promise<void> {
  const client = new CompletionClient(url, apiKey);
  try {
    await work(client);
  } catch (cause) {
    if (cause instanceof UserError) throw cause;
    const { message, code } = cause as NodeJS.ErrnoException;
    throw new UserError(`The benchmark of ${client.root} stopped: ${message || code}`, { cause });
  } finally {
    client.close();
  }
}

function record(line: string, now: number, timing: StreamTiming): void {
  if (!/^data: ?\{/.test(line)) return;
  const chunk: CompletionChunk = JSON.parse(line.slice("data:".length));
  if (chunk.error) throw new Error(`a stream ended in the error ${JSON.stringify(chunk.error)}`);
  if (chunk.choices?.length) timing.arrivals.push(now);
  if (chunk.usage) timing.outputTokens = chunk.usage.completion_tokens;
}
