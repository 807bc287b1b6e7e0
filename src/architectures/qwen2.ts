import type { Config } from "../checkpoint/config.js";
import type { Architecture, Families } from "./architecture.js";
import { llamaFamily } from "./llama.js";
import { markedSliding, slidingWindow } from "./mistral.js";

export const QWEN_MAX_POSITIONS = 32_768;

/** With `use_sliding_window`, the layers that `layer_types` marks, or else those from `max_window_layers` on. */
export function qwenWindow(config: Config, layer: number): number {
  if (!config.flag("use_sliding_window", false)) return 0;
  const slides = markedSliding(config, layer) ?? layer >= config.count("max_window_layers", 28, { least: 0 });
  return slides ? slidingWindow(config) : 0;
}

function qwen2(config: Config): Architecture {
  return llamaFamily(config, {
    biases: { qkv: true },
    window: (layer) => qwenWindow(config, layer),
    defaults: { maxPositions: QWEN_MAX_POSITIONS },
  });
}

export const FAMILIES: Families = { qwen2 };
