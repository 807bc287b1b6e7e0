import { join } from "node:path";
import { type JsonObject, readJson, readOptionalJson } from "../checkpoint/json.js";
import { DEFAULT_RANGES, readSamplingDefaults, type SamplingDefaults } from "./sampling-defaults.js";

export const GENERATION_FILE = "generation_config.json";

export interface GenerationOptions {
  /** `auto` takes the model's file, `vllm` takes only its end tokens, and anything else is a folder with another. */
  generationConfig?: string;
  overrideGenerationConfig?: JsonObject;
}

export interface GenerationConfig {
  file: JsonObject;
  samplingDefaults: SamplingDefaults;
  /** The operator's `max_new_tokens` bounds every reply. The model's own is only a default. */
  mostReplyTokens: number;
  notes: string[];
}

export async function readGenerationConfig(
  options: GenerationOptions,
  modelFolder?: string,
): Promise<GenerationConfig> {
  const { generationConfig: source = "auto", overrideGenerationConfig: overrides = {} } = options;
  const isModels = source === "auto" || source === "vllm";
  const file = isModels
    ? ((modelFolder === undefined ? undefined : await readOptionalJson(join(modelFolder, GENERATION_FILE))) ?? {})
    : await readJson(join(source, GENERATION_FILE));
  const overridden = readSamplingDefaults(overrides, "--override-generation-config");
  const samplingDefaults = readSamplingDefaults({ ...(source === "vllm" ? {} : file), ...overrides }, GENERATION_FILE);
  const unused = Object.keys(overrides).filter((key) => !Object.hasOwn(DEFAULT_RANGES, key));
  return {
    file,
    samplingDefaults,
    mostReplyTokens: (isModels ? overridden : samplingDefaults).max_new_tokens ?? Infinity,
    notes: unused.map((key) => `${key} in --override-generation-config has no effect`),
  };
}
