import type { Config } from "../checkpoint/config.js";
import type { Architecture, Families } from "./architecture.js";
import { llamaFamily } from "./llama.js";

/** A null turns the window off, but leaving the key out does not. */
export function slidingWindow(config: Config): number {
  return config.isNull("sliding_window") ? 0 : config.count("sliding_window", 4096);
}

/** Whether `layer_types` gives the layer a window. Undefined if the config has no such list. */
export function markedSliding(config: Config, layer: number): boolean | undefined {
  return config.has("layer_types") ? config.list("layer_types")[layer] === "sliding_attention" : undefined;
}

function mistral(config: Config): Architecture {
  const window = (layer: number): number => ((markedSliding(config, layer) ?? true) ? slidingWindow(config) : 0);
  return llamaFamily(config, { window, defaults: { maxPositions: 131_072 } });
}

export const FAMILIES: Families = { mistral };
