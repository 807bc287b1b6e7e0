import type { StreamTiming } from "./client.js";

/** What one number of users saw. */
export interface Figures {
  users: number;
  firstTokenMedianMs: number;
  firstTokenP99Ms: number;
  /** Gaps between the chunks of a stream. 0 when replies are one chunk long. */
  interTokenMedianMs: number;
  interTokenP99Ms: number;
  /** The median stream's rate after its first token. */
  streamTokensPerSecond: number;
  /** All output tokens over the time from the first request to the last token, so prefill counts against it. */
  totalTokensPerSecond: number;
  outputTokensPerRequest: number;
  /** The share of one core that the benchmark itself used. Near 1, it is the bottleneck. */
  clientLoad: number;
}

/** Interpolates between ranks, as NumPy does. 0 for no values. */
export function quantile(sorted: Float64Array, fraction: number): number {
  if (sorted.length === 0) return 0;
  const rank = (sorted.length - 1) * fraction;
  const below = sorted[Math.floor(rank)];
  return below + (sorted[Math.ceil(rank)] - below) * (rank % 1);
}

function sort(values: number[]): Float64Array {
  return new Float64Array(values).sort();
}

function lastArrival({ arrivals }: StreamTiming): number {
  return arrivals[arrivals.length - 1];
}

export function summarize(users: number, streams: StreamTiming[], clientCpuMs: number): Figures {
  const firstTokens = sort(streams.map(({ sentAt, arrivals }) => arrivals[0] - sentAt));
  const gaps = sort(streams.flatMap(({ arrivals }) => arrivals.slice(1).map((time, index) => time - arrivals[index])));
  const rates = streams
    .map((stream) => (1000 * (stream.outputTokens - 1)) / (lastArrival(stream) - stream.arrivals[0]))
    .filter(Number.isFinite);
  const start = streams.reduce((earliest, { sentAt }) => Math.min(earliest, sentAt), Number.POSITIVE_INFINITY);
  const elapsedMs = streams.reduce((latest, stream) => Math.max(latest, lastArrival(stream)), start) - start;
  const outputTokens = streams.reduce((sum, stream) => sum + stream.outputTokens, 0);
  return {
    users,
    firstTokenMedianMs: quantile(firstTokens, 0.5),
    firstTokenP99Ms: quantile(firstTokens, 0.99),
    interTokenMedianMs: quantile(gaps, 0.5),
    interTokenP99Ms: quantile(gaps, 0.99),
    streamTokensPerSecond: quantile(sort(rates), 0.5),
    totalTokensPerSecond: (1000 * outputTokens) / elapsedMs,
    outputTokensPerRequest: outputTokens / streams.length,
    clientLoad: clientCpuMs / elapsedMs,
  };
}

/** The median of each figure, taken on its own. */
export function medianFigures(repeats: Figures[]): Figures {
  const median = { ...repeats[0] };
  for (const name of Object.keys(median) as (keyof Figures)[]) {
    median[name] = quantile(sort(repeats.map((figures) => figures[name])), 0.5);
  }
  return median;
}
