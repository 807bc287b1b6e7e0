import type { Config } from "../checkpoint/config.js";
import { type Block, Decoder, type LayerBuilder } from "../layers/decoder.js";
import { LatentAttention, readLatentShape } from "../layers/latent-attention.js";
import { Mlp } from "../layers/mlp.js";
import { Moe, type MoeSpec } from "../layers/moe.js";
import { rmsNorm } from "../layers/norm.js";
import { readRope } from "../layers/rope.js";
import { type RoutingRule, readRouting } from "../layers/routing.js";
import type { Shard } from "../layers/shard.js";
import { Vocabulary } from "../layers/vocabulary.js";
import type { Norm } from "../program/ops.js";
import type { StoredLinear } from "../quant/stored-linear.js";
import { type Architecture, checkWidth, LAYER_LIMIT } from "./architecture.js";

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

function readExperts(
  config: Config,
  { methods, rule, ...defaults }: Generation,
): Omit<MoeSpec, "name" | "norm" | "hidden"> {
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

export interface DeepSeek extends Architecture {
  /** Also builds the layers past the last, which predict further tokens. */
  buildLayer: LayerBuilder;
}

function deepseek(config: Config, generation: Generation): DeepSeek {
  const hidden = checkWidth(config, "hidden_size", config.count("hidden_size"));
  const width = config.count("intermediate_size");
  const vocabularySize = config.count("vocab_size");
  const layerCount = config.count("num_hidden_layers", undefined, LAYER_LIMIT);
  const denseLayers = config.count("first_k_dense_replace", generation.denseLayers, { least: 0 });
  const epsilon = config.positive("rms_norm_eps", 1e-6);
  const tied = config.flag("tie_word_embeddings", false);
  const bias = config.flag("attention_bias", false);
  config.choice("mlp_bias", [false], false);
  config.choice("rope_interleave", [true], true);
  const shape = readLatentShape(config, QUERY_RANK);
  const table = readRope(config, shape.ropeSize, config.count("max_position_embeddings", generation.maxPositions));
  const scale = table.scoreGain / Math.sqrt(shape.keySize + shape.ropeSize);
  const experts = readExperts(config, generation);

  function buildMlp(shard: Shard, name: string, norm: Norm): Block {
    const read = (module: string, rows: number, columns: number): StoredLinear =>
      shard.modules.linear(`${name}.${module}`, { rows, columns }, false);
    const inputs = ["gate_proj", "up_proj"].map((module) => ({ source: read(module, width, hidden) }));
    return new Mlp(shard, { norm, activation: "silu", inputs, down: read("down_proj", hidden, width) });
  }

  const buildLayer: LayerBuilder = (shard, layer) => {
    const prefix = `model.layers.${layer}`;
    const [before, after] = ["input_layernorm", "post_attention_layernorm"].map((module) =>
      rmsNorm(shard, `${prefix}.${module}`, hidden, epsilon),
    );
    const rope = { frequencies: shard.memory.floats(table.frequencies), gain: table.gain };
    const name = `${prefix}.mlp`;
    return [
      new LatentAttention(shard, { name: `${prefix}.self_attn`, norm: before, hidden, shape, scale, rope, bias }),
      layer < denseLayers ? buildMlp(shard, name, after) : new Moe(shard, { name, norm: after, hidden, ...experts }),
    ];
  };

  function build(shard: Shard): Decoder {
    const vocabulary = new Vocabulary(shard, {
      embedding: shard.modules.table("model.embed_tokens", { rows: vocabularySize, columns: hidden }),
      finalNorm: rmsNorm(shard, "model.norm", hidden, epsilon),
      tied,
    });
    return new Decoder(shard, vocabulary, layerCount, buildLayer);
  }

  const predictors = config.count("num_nextn_predict_layers", 1, { least: 0, most: 16 });
  const predictorLayers = Array.from({ length: predictors }, (_, index) => layerCount + index);
  const skipped = new RegExp(`\\.rotary_emb\\.inv_freq$|^model\\.layers\\.(${predictorLayers.join("|")})\\.`);
  const { maxPositions } = table;
  return { vocabularySize, maxPositions, learnedPositions: false, heads: shape.heads, skipped, build, buildLayer };
}

export function deepseekV2(config: Config): DeepSeek {
  return deepseek(config, V2);
}

export function deepseekV3(config: Config): DeepSeek {
  return deepseek(config, V3);
}
