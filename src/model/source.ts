import { join } from "node:path";
import { Config } from "../checkpoint/config.js";
import { isJsonObject, type JsonObject, readJson } from "../checkpoint/json.js";
import type { MethodName } from "../quant/method-names.js";
import { checkMethod, withDetectedFormat } from "../quant/recognize.js";
import type { ModelSource } from "./api.js";
import { type CatalogueEntry, findInCatalogue } from "./catalogue.js";

export interface ModelSourceOptions {
  /** `findFolder` gives none only for a model of the catalogue with dummy weights. */
  folder?: string;
  name: string;
  dummy: boolean;
  /** Replace keys of the config, or of its `text_config`. */
  overrides?: JsonObject;
  /** What `--quantization` says. */
  method?: MethodName;
}

/** RoPE has two spellings, and an override in either must win, without losing a theta that it does not name. */
export function withOverrides(config: JsonObject, overrides?: JsonObject): JsonObject {
  if (!overrides) return config;
  const { rope_theta, ...rope_parameters } = isJsonObject(config.rope_parameters) ? config.rope_parameters : {};
  const thetaOnTop = rope_theta === undefined ? {} : { rope_theta, rope_parameters };
  const noOlderScaling = "rope_parameters" in overrides ? { rope_scaling: null } : {};
  const [text, textOverrides] = [config.text_config, overrides.text_config];
  const section = isJsonObject(text) &&
    isJsonObject(textOverrides) && { text_config: withOverrides(text, textOverrides) };
  return { ...config, ...thetaOnTop, ...noOlderScaling, ...overrides, ...section };
}

async function readConfig(folder: string): Promise<JsonObject> {
  return withDetectedFormat(await readJson(join(folder, "config.json")), folder);
}

export async function readModelSource(options: ModelSourceOptions): Promise<ModelSource> {
  const { folder, name, dummy, overrides, method } = options;
  const stored = folder === undefined ? (findInCatalogue(name) as CatalogueEntry).config : await readConfig(folder);
  const config = withOverrides(stored, overrides);
  if (method) checkMethod(new Config(config), method);
  return { folder, config, dummy };
}
