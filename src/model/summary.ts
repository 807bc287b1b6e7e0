import { readArchitecture } from "../architectures/registry.js";
import { Config } from "../checkpoint/config.js";
import { recognizeFormat } from "../quant/recognize.js";
import type { ModelSource, ModelSummary } from "./api.js";

/** Refuses a config that Octavo cannot serve. */
export function summarizeModel(source: ModelSource): ModelSummary {
  const config = new Config(source.config);
  const { name, vocabularySize, maxPositions, heads } = readArchitecture(config);
  return { architecture: name, format: recognizeFormat(config).description, vocabularySize, maxPositions, heads };
}
