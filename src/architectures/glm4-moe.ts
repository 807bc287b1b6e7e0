/** GLM-4.5 and its kin: attention that rotates half of each head, and experts routed as DeepSeek-V3's are. */

import type { Config } from "../checkpoint/config.js";
import { readRouting } from "../layers/routing.js";
import type { Architecture, Families } from "./architecture.js";
import { llamaAttention, llamaMlp } from "./llama.js";
import { type ExpertsPlan, Stack } from "./stack.js";

function readExperts(config: Config): ExpertsPlan {
  const keys = {
    experts: "n_routed_experts",
    chosen: "num_experts_per_tok",
    groups: "n_group",
    keptGroups: "topk_group",
  };
  const [normalize, scale] = [config.flag("norm_topk_prob", true), config.positive("routed_scaling_factor", 1)];
  const width = config.count("moe_intermediate_size");
  return {
    width,
    routing: readRouting(config, keys, { scores: "sigmoid", rankBy: "bestTwo", normalize, scale }),
    correctionBias: true,
    shared: { module: "shared_experts", width: width * config.count("n_shared_experts", 1) },
  };
}

function glm4Moe(config: Config): Architecture {
  const stack = new Stack(config, { epsilon: 1e-5 });
  const { withWindow, ...facts } = llamaAttention(stack, {
    biases: { qkv: config.flag("attention_bias", false) },
    headNorms: config.flag("use_qk_norm", false),
    defaults: { maxPositions: 131_072, rotatedShare: 0.5 },
  });
  const denseLayers = config.count("first_k_dense_replace", 1, { least: 0 });
  const experts = stack.experts(readExperts(config));
  return stack.architecture({ ...facts, skipped: stack.predictors() }, (layer) => [
    withWindow(0),
    layer < denseLayers ? llamaMlp(stack) : experts,
  ]);
}

export const FAMILIES: Families = { glm4_moe: glm4Moe };
