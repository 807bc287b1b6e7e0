import type { CompletionClient, StreamTiming } from "./client.js";
import { type Figures, medianFigures, summarize } from "./figures.js";

export interface Workload {
  model: string;
  inputLength: number;
  outputLength: number;
  requestsPerUser: number;
  /** Untimed requests a user, before each number of users is timed. */
  warmUp: number;
  repeats: number;
  /** Prompts draw from the ids below this. */
  vocabulary: number;
  /** Merged into each request, over the benchmark's own fields. */
  extraBody: object;
}

export interface Point extends Figures {
  repeats: Figures[];
}

/** A saved run. */
export interface Sweep {
  label: string;
  workload: Workload;
  points: Point[];
}

/** Deliberately unseeded: a second run with the same prompts would time the server's prefix cache. */
function requestBody({ model, inputLength, outputLength, vocabulary, extraBody }: Workload): Buffer {
  const body = {
    model,
    prompt: Array.from({ length: inputLength }, () => Math.floor(Math.random() * vocabulary)),
    max_tokens: outputLength,
    temperature: 0,
    ignore_eos: true,
    stream: true,
    stream_options: { include_usage: true },
    ...extraBody,
  };
  return Buffer.from(JSON.stringify(body));
}

/** A closed loop: the users start together, and each sends its next request when its last reply ends. */
async function runUsers(
  client: CompletionClient,
  workload: Workload,
  users: number,
  requests: number,
): Promise<Figures> {
  const scripts = Array.from({ length: users }, () => Array.from({ length: requests }, () => requestBody(workload)));
  const streams: StreamTiming[] = [];
  const cpuBefore = process.cpuUsage();
  await Promise.all(
    scripts.map(async (bodies) => {
      for (const body of bodies) streams.push(await client.complete(body));
    }),
  );
  const { user, system } = process.cpuUsage(cpuBefore);
  return summarize(users, streams, (user + system) / 1000);
}

export async function measurePoint(client: CompletionClient, workload: Workload, users: number): Promise<Point> {
  if (workload.warmUp > 0) await runUsers(client, workload, users, workload.warmUp);
  const repeats: Figures[] = [];
  while (repeats.length < workload.repeats) {
    repeats.push(await runUsers(client, workload, users, workload.requestsPerUser));
  }
  return { ...medianFigures(repeats), repeats };
}
