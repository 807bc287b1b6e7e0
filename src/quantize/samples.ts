/** The text for calibration and evaluation. */

import { readFile } from "node:fs/promises";
import { isJsonObject, tryJson } from "../checkpoint/json.js";
import { UserError } from "../errors.js";
import type { Tokenizer } from "../text/tokenizer.js";

/** Few tokens are longer, so a large file need not be tokenised to its end. */
const CHARACTERS_PER_TOKEN = 16;

async function readText(path: string): Promise<string> {
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(await readFile(path)).replace(/\r\n?/g, "\n");
  } catch (cause) {
    throw new UserError(`Cannot read ${path} as UTF-8 text: ${(cause as Error).message}`, { cause });
  }
}

function readRecords(path: string, text: string): string[] {
  return text.split("\n").flatMap((line, index) => {
    if (line.trim() === "") return [];
    const record = tryJson(line);
    if (isJsonObject(record) && typeof record.text === "string") return [record.text];
    throw new UserError(`Line ${index + 1} of ${path} must be a JSON object with a string "text"`);
  });
}

/** A JSON file has a document on each line, and any other file is one. Each is cut into runs of `length` tokens. */
export async function readSamples(
  path: string,
  tokenizer: Tokenizer,
  length: number,
  mostTokens: number,
): Promise<number[][]> {
  const text = await readText(path);
  const samples: number[][] = [];
  let left = mostTokens;
  for (const document of /\.(jsonl?|ndjson)$/i.test(path) ? readRecords(path, text) : [text]) {
    if (left < 2) break;
    const start = document.slice(0, left * CHARACTERS_PER_TOKEN);
    const encoded = await tokenizer.encode(start, { addSpecialTokens: true, limit: Infinity });
    const tokens = [...(encoded ?? [])].slice(0, left);
    left -= tokens.length;
    for (let first = 0; first + 1 < tokens.length; first += length) samples.push(tokens.slice(first, first + length));
  }
  if (samples.length === 0) throw new UserError(`${path} holds no text, or less than two tokens of it`);
  return samples;
}
