import type { Config } from "../checkpoint/config.js";
import { readRouting } from "../layers/routing.js";
import type { Architecture, Families } from "./architecture.js";
import { llamaBiases, llamaFamily } from "./llama.js";
import { slidingWindow } from "./mistral.js";
import { QWEN_MAX_POSITIONS } from "./qwen2.js";
import type { ExpertsPlan } from "./stack.js";

/** A layer's experts, or nothing where it has a plain MLP. `normalize` is for a config with no `norm_topk_prob`. */
export function qwenExperts(config: Config, layer: number, normalize = false): ExpertsPlan | undefined {
  const plainLayers = config.has("mlp_only_layers") ? config.list("mlp_only_layers") : [];
  if (plainLayers.includes(layer) || (layer + 1) % config.count("decoder_sparse_step", 1) !== 0) return undefined;
  // transformers 5 writes the first name.
  const experts = config.has("num_local_experts") ? "num_local_experts" : "num_experts";
  const rule = { scores: "softmax", normalize: config.flag("norm_topk_prob", normalize), scale: 1 } as const;
  return {
    routing: readRouting(config, { experts, chosen: "num_experts_per_tok" }, rule),
    width: config.count("moe_intermediate_size"),
  };
}

function qwen3Moe(config: Config): Architecture {
  return llamaFamily(config, {
    biases: { ...llamaBiases(config), mlp: false },
    headNorms: true,
    window: () => (config.flag("use_sliding_window", false) ? slidingWindow(config) : 0),
    experts: (layer) => qwenExperts(config, layer),
    defaults: { maxPositions: QWEN_MAX_POSITIONS },
  });
}

export const FAMILIES: Families = { qwen3_moe: qwen3Moe };
