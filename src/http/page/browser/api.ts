/** URLs here are relative, so that the page also works under a proxy's path prefix. */

import { createParser } from "./eventsource-parser.js";

export interface Message {
  role: "system" | "user" | "assistant";
  content: string;
}

/** What arrived in one read from the network. */
export interface Progress {
  content: string;
  reasoning: string;
  /** Generated so far. */
  tokens: number;
  finishReason?: string;
}

interface Chunk {
  choices: { delta: { content?: string | null; reasoning?: string | null }; finish_reason: string | null }[];
  usage?: { completion_tokens: number };
  error?: { message: string };
}

export class KeyRefused extends Error {}

const CONNECTION_LOST = "The connection closed before the reply was complete.";

export async function fetchModelName(apiKey: string): Promise<string> {
  const response = await request("v1/models", apiKey);
  return (await response.json()).data[0].id;
}

/** Throws an error whose message is fit to show, also when aborted. */
export async function* streamChat(body: object, apiKey: string, signal: AbortSignal): AsyncGenerator<Progress> {
  const streaming = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const init = { method: "POST", body: JSON.stringify({ ...body, ...streaming }), signal };
  const response = await request("v1/chat/completions", apiKey, init);
  const reader = (response.body as ReadableStream).pipeThrough(new TextDecoderStream()).getReader();
  const events: string[] = [];
  const parser = createParser({ onEvent: ({ data }) => events.push(data) });
  while (true) {
    const { value } = await reader.read().catch(() => ({ value: undefined }));
    if (value === undefined) throw new Error(CONNECTION_LOST);
    parser.feed(value);
    const arrived = events.splice(0);
    const chunks: Chunk[] = arrived.filter((data) => data !== "[DONE]").map((data) => JSON.parse(data));
    const output = chunks.filter((chunk) => chunk.choices?.length > 0);
    if (output.length > 0) yield merge(output);
    const failure = chunks.find((chunk) => chunk.error)?.error;
    if (failure) throw new Error(failure.message);
    if (arrived.includes("[DONE]")) return;
  }
}

function merge(chunks: Chunk[]): Progress {
  const deltas = chunks.map((chunk) => chunk.choices[0].delta);
  const last = chunks[chunks.length - 1];
  return {
    content: deltas.map((delta) => delta.content ?? "").join(""),
    reasoning: deltas.map((delta) => delta.reasoning ?? "").join(""),
    tokens: last.usage?.completion_tokens ?? 0,
    finishReason: last.choices[0].finish_reason ?? undefined,
  };
}

async function request(path: string, apiKey: string, init: RequestInit = {}): Promise<Response> {
  const headers = { "content-type": "application/json", ...(apiKey && { authorization: `Bearer ${apiKey}` }) };
  const response = await fetch(path, { ...init, headers }).catch(() => {
    throw new Error("The server cannot be reached. Is it still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new KeyRefused(apiKey ? "The server refused this API key." : "This server needs an API key.");
  }
  // A proxy's error is not in the API's shape.
  const refusal = await response.json().catch(() => undefined);
  throw new Error(refusal?.error?.message ?? `The request failed with HTTP status ${response.status}.`);
}
