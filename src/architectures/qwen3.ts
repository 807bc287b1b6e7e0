import type { Config } from "../checkpoint/config.js";
import type { Architecture, Families } from "./architecture.js";
import { llamaBiases, llamaFamily } from "./llama.js";
import { QWEN_MAX_POSITIONS, qwenWindow } from "./qwen2.js";

function qwen3(config: Config): Architecture {
  return llamaFamily(config, {
    biases: { ...llamaBiases(config), mlp: false },
    headNorms: true,
    window: (layer) => qwenWindow(config, layer),
    defaults: { headSize: 128, maxPositions: QWEN_MAX_POSITIONS },
  });
}

export const FAMILIES: Families = { qwen3 };
