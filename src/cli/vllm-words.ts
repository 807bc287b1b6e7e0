/** What lets a command line that was written for vLLM run as it is. */

import { tryJson } from "../checkpoint/json.js";

/** Common in vLLM's command lines, and either always so here or without a counterpart. */
export const IGNORED_FLAGS = [
  "--async-scheduling",
  "--compilation-config <json>",
  "--disable-custom-all-reduce",
  "--disable-log-requests",
  "--disable-log-stats",
  "--disable-uvicorn-access-log",
  "--distributed-executor-backend <name>",
  "--enable-auto-tool-choice",
  "--enable-chunked-prefill",
  "--enable-log-requests",
  "--enable-prompt-tokens-details",
  "--language-model-only",
  "--limit-mm-per-prompt <json>",
  "--no-enable-chunked-prefill",
  "--no-enable-log-requests",
  "--seed <number>",
  "--swap-space <gibibytes>",
  "--trust-remote-code",
  "--uvicorn-log-level <level>",
];

const SHORT_FLAGS = new Map([
  ["-tp", "--tensor-parallel-size"],
  ["-ep", "--enable-expert-parallel"],
  ["-sc", "--speculative-config"],
  ["-pp", "--pipeline-parallel-size"],
]);

/** Rewrites what vLLM accepts and commander does not: `--a_b`, `-tp`, and `--flag.key value` for `--flag {"key":value}`. */
export function normalizeServeArguments(words: readonly string[]): string[] {
  const normal: string[] = [];
  for (let at = 0; at < words.length; at++) {
    const parts = /^(-[\w-]+)((?:\.[\w-]+)*)(?:=(.*))?$/s.exec(words[at]);
    const flag = parts?.[1].startsWith("--") ? parts[1].replaceAll("_", "-") : SHORT_FLAGS.get(parts?.[1] ?? "");
    if (!parts || !flag) {
      normal.push(words[at]);
    } else if (parts[2]) {
      const text = parts[3] ?? words[++at] ?? "";
      const keys = parts[2].slice(1).split(".");
      normal.push(flag, JSON.stringify(keys.reduceRight((inner, key) => ({ [key]: inner }), tryJson(text) ?? text)));
    } else {
      normal.push(parts[3] === undefined ? flag : `${flag}=${parts[3]}`);
    }
  }
  return normal;
}
