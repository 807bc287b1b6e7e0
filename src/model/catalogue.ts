import { readdirSync, readFileSync } from "node:fs";
import { basename } from "node:path";
import type { JsonObject } from "../checkpoint/json.js";

export interface CatalogueEntry {
  /** The file's name in models/, without its extension. */
  name: string;
  hubId: string;
  config: JsonObject;
}

const FOLDER = new URL("../../models/", import.meta.url);

export function listCatalogue(): CatalogueEntry[] {
  return readdirSync(FOLDER)
    .filter((file) => file.endsWith(".json"))
    .map((file) => ({ name: basename(file, ".json"), ...JSON.parse(readFileSync(new URL(file, FOLDER), "utf8")) }));
}

/** By catalogue name or hub id, in any case. */
export function findInCatalogue(name: string): CatalogueEntry | undefined {
  const wanted = name.toLowerCase();
  return listCatalogue().find((entry) => entry.name === wanted || entry.hubId.toLowerCase() === wanted);
}
