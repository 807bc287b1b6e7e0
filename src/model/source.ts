import { join } from "node:path";
import { type JsonObject, readJson } from "../checkpoint/json.js";
import { UserError } from "../errors.js";
import type { ModelSource } from "./api.js";
import { findInCatalogue, listCatalogue } from "./catalogue.js";

export interface ModelSourceOptions {
  /** Without a folder, `name` is looked up in the catalogue and the weights must be dummies. */
  folder?: string;
  name: string;
  dummy: boolean;
  /** Replace top-level keys of the config. */
  overrides?: JsonObject;
}

export function isCatalogued(name: string): boolean {
  return findInCatalogue(name) !== undefined;
}

function cataloguedConfig(name: string, dummy: boolean): JsonObject {
  const entry = findInCatalogue(name);
  if (!entry) {
    const names = listCatalogue().map((known) => known.name);
    throw new UserError(`${name} is not in the catalogue, which has ${names.join(", ")}`);
  }
  if (!dummy) throw new UserError(`The catalogue holds no weights: serve ${entry.hubId}, or pass --load-format dummy`);
  return entry.config;
}

export async function readModelSource({ folder, name, dummy, overrides }: ModelSourceOptions): Promise<ModelSource> {
  const config = folder === undefined ? cataloguedConfig(name, dummy) : await readJson(join(folder, "config.json"));
  return { folder, config: { ...config, ...overrides }, dummy };
}
