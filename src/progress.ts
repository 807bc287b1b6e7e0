import { Presets, SingleBar } from "cli-progress";
import type { Logger } from "pino";

export interface Progress {
  update(done: number): void;
  stop(): void;
}

export interface ProgressOptions {
  total: number;
  /** "bytes" are scaled to MB or GB; "fraction" shows only the percentage; any other word follows the counts. */
  unit: string;
}

const LOG_INTERVAL_MS = 5000;

export function formatBytes(bytes: number): string {
  if (bytes < 1e6) return `${Math.ceil(bytes / 1e3)} kB`;
  return bytes >= 1e9 ? `${(bytes / 1e9).toFixed(2)} GB` : `${(bytes / 1e6).toFixed(1)} MB`;
}

function describe(done: number, { total, unit }: ProgressOptions): string {
  const percent = `${total > 0 ? Math.floor((100 * done) / total) : 100}%`;
  if (unit === "fraction") return percent;
  if (unit === "bytes") return `${percent} (${formatBytes(done)} of ${formatBytes(total)})`;
  return `${percent} (${Math.floor(done)} of ${total} ${unit})`;
}

/** A bar on a terminal. Elsewhere a log line every few seconds, so that quick work logs nothing. */
export function startProgress(logger: Pick<Logger, "info">, label: string, options: ProgressOptions): Progress {
  if (process.stderr.isTTY) {
    const bar = new SingleBar(
      { format: "{label} {bar} {amount}", barsize: 30, clearOnComplete: true, linewrap: true },
      Presets.shades_classic,
    );
    bar.start(options.total, 0, { label, amount: describe(0, options) });
    return { update: (done) => bar.update(done, { amount: describe(done, options) }), stop: () => bar.stop() };
  }
  let loggedAt = Date.now();
  return {
    update(done: number): void {
      if (Date.now() - loggedAt < LOG_INTERVAL_MS) return;
      loggedAt = Date.now();
      logger.info(`${label}: ${describe(done, options)}`);
    },
    stop(): void {},
  };
}
