import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import JSON5 from "json5";
import { UserError } from "../errors.js";

export type JsonObject = Record<string, unknown>;

export function isJsonObject(value: unknown): value is JsonObject {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** Undefined if the text is not JSON. */
export function tryJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

/** Python writes bare Infinity and NaN, which only JSON5 reads; but JSON5 would take seconds over a tokenizer. */
function parsePythonJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return JSON5.parse(text);
  }
}

/** Reads one of a checkpoint's JSON files, all of which hold an object. */
export async function readJson(path: string): Promise<JsonObject> {
  let value: unknown;
  try {
    value = parsePythonJson(new TextDecoder().decode(await readFile(path)));
  } catch (cause) {
    throw new UserError(`Cannot read ${path}: ${(cause as Error).message}`, { cause });
  }
  if (!isJsonObject(value)) throw new UserError(`${path} must hold a JSON object`);
  return value;
}

export async function readOptionalJson(path: string): Promise<JsonObject | undefined> {
  return existsSync(path) ? readJson(path) : undefined;
}
