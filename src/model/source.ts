import { join } from "node:path";
import { Config } from "../checkpoint/config.js";
import { isJsonObject, type JsonObject, readJson } from "../checkpoint/json.js";
import { UserError } from "../errors.js";
import type { MethodName } from "../quant/method-names.js";
import { checkMethod, withDetectedFormat } from "../quant/recognize.js";
import type { ModelSource } from "./api.js";
import { findInCatalogue, listCatalogue } from "./catalogue.js";

export interface ModelSourceOptions {
  /** Without a folder, `name` is looked up in the catalogue and the weights must be dummies. */
  folder?: string;
  name: string;
  dummy: boolean;
  /** Replace top-level keys of the config. */
  overrides?: JsonObject;
  /** What `--quantization` says. */
  method?: MethodName;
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

/** RoPE has two spellings, and an override in either must win, without losing a theta that it does not name. */
export function withOverrides(config: JsonObject, overrides?: JsonObject): JsonObject {
  if (!overrides) return config;
  const { rope_theta, ...rope_parameters } = isJsonObject(config.rope_parameters) ? config.rope_parameters : {};
  const thetaOnTop = rope_theta === undefined ? {} : { rope_theta, rope_parameters };
  const noOlderScaling = "rope_parameters" in overrides ? { rope_scaling: null } : {};
  return { ...config, ...thetaOnTop, ...noOlderScaling, ...overrides };
}

async function readConfig(folder: string): Promise<JsonObject> {
  return withDetectedFormat(await readJson(join(folder, "config.json")), folder);
}

export async function readModelSource(options: ModelSourceOptions): Promise<ModelSource> {
  const { folder, name, dummy, overrides, method } = options;
  const stored = folder === undefined ? cataloguedConfig(name, dummy) : await readConfig(folder);
  const config = withOverrides(stored, overrides);
  if (method) checkMethod(new Config(config), method);
  return { folder, config, dummy };
}
