import type { Config } from "../checkpoint/config.js";
import type { Architecture, Families } from "./architecture.js";
import { llamaBiases, llamaFamily } from "./llama.js";

function granite(config: Config): Architecture {
  return llamaFamily(config, {
    biases: llamaBiases(config),
    gains: {
      embedding: config.positive("embedding_multiplier", 1),
      scores: config.positive("attention_multiplier", 1),
      branch: config.positive("residual_multiplier", 1),
      logits: 1 / config.positive("logits_scaling", 1),
    },
  });
}

export const FAMILIES: Families = { granite };
