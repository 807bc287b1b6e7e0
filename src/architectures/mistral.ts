import type { Config } from "../checkpoint/config.js";
import type { Architecture } from "./architecture.js";
import { llamaFamily } from "./llama.js";

/** A null turns the window off, but leaving the key out does not. */
export function slidingWindow(config: Config): number {
  return config.isNull("sliding_window") ? 0 : config.count("sliding_window", 4096);
}

export function mistral(config: Config): Architecture {
  return llamaFamily(config, { window: () => slidingWindow(config), defaults: { maxPositions: 131_072 } });
}
