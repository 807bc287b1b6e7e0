import type { Config } from "../checkpoint/config.js";
import { LatentAttention, readLatentShape } from "../layers/latent-attention.js";
import { readRope } from "../layers/rope.js";
import { type RoutingRule, readRouting } from "../layers/routing.js";
import type { Architecture, Families } from "./architecture.js";
import { llamaMlp } from "./llama.js";
import { type BlockBuilder, type ExpertsPlan, Stack } from "./stack.js";

/** How a generation routes, and what its config means by leaving a key out. */
interface Generation {
  /** By `topk_method`. The first is the default. */
  methods: Record<string, Pick<RoutingRule, "rankBy">>;
  rule: RoutingRule;
  denseLayers: number;
  sharedExperts: number;
  maxPositions: number;
}

const V2: Generation = {
  methods: { greedy: {}, group_limited_greedy: { rankBy: "best" } },
  rule: { scores: "softmax", normalize: false, scale: 1 },
  denseLayers: 0,
  sharedExperts: 2,
  maxPositions: 2048,
};

const V3: Generation = {
  methods: { noaux_tc: { rankBy: "bestTwo" } },
  rule: { scores: "sigmoid", normalize: true, scale: 2.5 },
  denseLayers: 3,
  sharedExperts: 1,
  maxPositions: 4096,
};

const QUERY_RANK = 1536;
const MTP = { embeddingNorm: "enorm", hiddenNorm: "hnorm", projection: "eh_proj", finalNorm: "shared_head.norm" };

function readExperts(config: Config, { methods, rule, ...defaults }: Generation): ExpertsPlan {
  const { rankBy } = config.lookUp("topk_method", methods, Object.keys(methods)[0]);
  config.choice("scoring_func", [rule.scores], rule.scores);
  config.choice("moe_layer_freq", [1], 1);
  // DeepSeek's code and transformers disagree on what a V2 that normalises computes.
  const normalize = config.choice("norm_topk_prob", rule.normalize ? [true, false] : [false], rule.normalize);
  const scale = config.positive("routed_scaling_factor", rule.scale);
  const groupKeys = rankBy && { groups: "n_group", keptGroups: "topk_group" };
  const keys = { experts: "n_routed_experts", chosen: "num_experts_per_tok", ...groupKeys };
  const width = config.count("moe_intermediate_size");
  const shared = config.isNull("n_shared_experts")
    ? 0
    : config.count("n_shared_experts", defaults.sharedExperts, { least: 0 });
  return {
    width,
    routing: readRouting(config, keys, { ...rule, normalize, scale, rankBy }),
    correctionBias: rule.scores === "sigmoid",
    shared: shared > 0 ? { module: "shared_experts", width: shared * width } : undefined,
  };
}

function deepseek(config: Config, generation: Generation): Architecture {
  const stack = new Stack(config);
  const denseLayers = config.count("first_k_dense_replace", generation.denseLayers, { least: 0 });
  const bias = config.flag("attention_bias", false);
  config.choice("mlp_bias", [false], false);
  config.choice("rope_interleave", [true], true);
  const shape = readLatentShape(config, QUERY_RANK);
  const table = readRope(config, shape.ropeSize, config.count("max_position_embeddings", generation.maxPositions));
  const scale = table.scoreGain / Math.sqrt(shape.keySize + shape.ropeSize);
  const attention: BlockBuilder = (shard, layer, norm) => {
    const rope = { frequencies: shard.memory.floats(table.frequencies), gain: table.gain };
    return new LatentAttention(shard, {
      name: `${layer}.self_attn`,
      norm,
      hidden: stack.hidden,
      shape,
      scale,
      rope,
      bias,
    });
  };
  const experts = stack.experts(readExperts(config, generation));

  const skipped = stack.predictors();
  const predictor = `model.layers.${stack.layerCount}`;
  const buildMtp: Architecture["buildMtp"] = (shard) =>
    stack.mtp(shard, predictor, MTP, stack.layer(shard, predictor, [attention, experts]));
  return stack.architecture({ maxPositions: table.maxPositions, heads: shape.heads, skipped, buildMtp }, (layer) => [
    attention,
    layer < denseLayers ? llamaMlp(stack) : experts,
  ]);
}

function deepseekV2(config: Config): Architecture {
  return deepseek(config, V2);
}

function deepseekV3(config: Config): Architecture {
  return deepseek(config, V3);
}

export const FAMILIES: Families = { deepseek_v2: deepseekV2, deepseek_v3: deepseekV3, kimi_k2: deepseekV3 };
