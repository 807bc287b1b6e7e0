import type { Config } from "../checkpoint/config.js";
import { readRouting } from "../layers/routing.js";
import type { Architecture, Families } from "./architecture.js";
import { llamaFamily } from "./llama.js";

function mixtral(config: Config): Architecture {
  const keys = { experts: "num_local_experts", chosen: "num_experts_per_tok" };
  const routing = readRouting(config, keys, { scores: "softmax", normalize: true, scale: 1 });
  return llamaFamily(config, {
    window: () => config.count("sliding_window", 0, { least: 0 }),
    experts: () => ({ module: "block_sparse_moe", routing, width: config.count("intermediate_size") }),
    defaults: { maxPositions: 131_072, epsilon: 1e-5, theta: 1e6 },
  });
}

export const FAMILIES: Families = { mixtral };
