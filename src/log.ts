import { type Logger, pino } from "pino";
import { UserError } from "./errors.js";

/** Python's names, as VLLM_LOGGING_LEVEL takes them. */
const LEVELS: Readonly<Record<string, string>> = {
  DEBUG: "debug",
  INFO: "info",
  WARNING: "warn",
  ERROR: "error",
  CRITICAL: "fatal",
};

/** Readable lines on a terminal, JSON lines elsewhere. Writes are synchronous, so none is lost when the process ends. */
export async function createLogger(): Promise<Logger> {
  const name = process.env.VLLM_LOGGING_LEVEL || "INFO";
  const level = LEVELS[name.toUpperCase()];
  if (!level) throw new UserError(`VLLM_LOGGING_LEVEL is ${name}. Use one of ${Object.keys(LEVELS).join(", ")}.`);
  if (process.stdout.isTTY) {
    const { default: pretty } = await import("pino-pretty");
    return pino({ level, base: null }, pretty({ sync: true, singleLine: true, translateTime: "SYS:HH:MM:ss" }));
  }
  const formatters = { level: (label: string): object => ({ level: label }) };
  return pino(
    { level, base: null, formatters, timestamp: pino.stdTimeFunctions.isoTime },
    pino.destination({ sync: true }),
  );
}
