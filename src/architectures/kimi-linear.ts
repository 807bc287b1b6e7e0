/** Kimi-Linear: delta nets with a decay for each key channel, and latent attention with no positions. */

import type { Config } from "../checkpoint/config.js";
import { DeltaNet, type GateRows } from "../layers/delta-net.js";
import { LatentAttention, readLatentShape } from "../layers/latent-attention.js";
import { readRouting } from "../layers/routing.js";
import { DELTA_HEAD_SIZES, DELTA_TAPS } from "../program/ops.js";
import { type Architecture, type Families, HEAD_LIMIT, readRecurrentLayers } from "./architecture.js";
import { llamaMlp } from "./llama.js";
import { type BlockBuilder, Stack } from "./stack.js";

const KINDS = ["q", "k", "v"];
const EXPERTS_MODULE = "block_sparse_moe";

/** Releases keep the delta net's sizes in a section, and transformers writes them beside the others. */
function deltaNet(stack: Stack): BlockBuilder {
  const { config, hidden } = stack;
  const section = config.section("linear_attn_config");
  const heads = section.count("num_heads", config.count("linear_num_heads", 32), HEAD_LIMIT);
  const headSize = section.choice("head_dim", DELTA_HEAD_SIZES, config.count("linear_head_dim", 128));
  section.choice("short_conv_kernel_size", [DELTA_TAPS], config.count("linear_conv_kernel_dim", DELTA_TAPS));
  const channels = heads * headSize;
  return (shard, layer, norm) => {
    const { modules } = shard;
    const name = `${layer}.self_attn`;
    const [queries, keys, values] = KINDS.map((kind) => ({
      source: modules.linear(`${name}.${kind}_proj`, { rows: channels, columns: hidden }, false),
    }));
    const lowRank = (kind: string): GateRows => ({
      bottleneck: modules.head(`${name}.${kind}_a_proj`, { rows: headSize, columns: hidden }),
      source: modules.head(`${name}.${kind}_b_proj`, { rows: channels, columns: headSize }),
    });
    return new DeltaNet(shard, {
      ...{ heads, keyHeads: heads, headSize, norm, queries, keys, values },
      beta: { source: modules.head(`${name}.b_proj`, { rows: heads, columns: hidden }) },
      decay: lowRank("f"),
      gate: lowRank("g"),
      convolutions: KINDS.map((kind) =>
        modules.vector(`${name}.${kind}_conv1d.weight`, [channels, 1, DELTA_TAPS], 1 / DELTA_TAPS),
      ),
      decayLog: modules.vector(`${name}.A_log`, [1, 1, heads, 1], -1),
      decayBias: modules.vector(`${name}.dt_bias`, channels, -1),
      headNorm: stack.norm(shard, `${name}.o_norm`, headSize),
      gateActivation: "sigmoid",
      output: modules.linear(`${name}.o_proj`, { rows: hidden, columns: channels }, false),
    });
  };
}

function experts(stack: Stack): BlockBuilder {
  const { config } = stack;
  config.choice("moe_router_activation_func", ["sigmoid"], "sigmoid");
  config.choice("moe_layer_freq", [1], 1);
  const keys = {
    experts: "num_experts",
    chosen: "num_experts_per_token",
    groups: "num_expert_group",
    keptGroups: "topk_group",
  };
  const [normalize, scale] = [config.flag("moe_renormalize", true), config.positive("routed_scaling_factor", 2.446)];
  const routing = readRouting(config, keys, { scores: "sigmoid", rankBy: "bestTwo", normalize, scale });
  const width = config.count("moe_intermediate_size");
  const sharedWidth = width * config.count("num_shared_experts", 1, { least: 0 });
  const shared = sharedWidth > 0 ? { module: "shared_experts", width: sharedWidth } : undefined;
  return stack.experts({ width, routing, correctionBias: true, shared, module: EXPERTS_MODULE });
}

/** transformers saves a dense layer under the experts' name too. */
function denseMlp(stack: Stack): BlockBuilder {
  const [released, resaved] = ["mlp", EXPERTS_MODULE].map((module) => llamaMlp(stack, false, module));
  return (shard, layer, norm) =>
    (shard.modules.has(`${layer}.${EXPERTS_MODULE}.down_proj`) ? resaved : released)(shard, layer, norm);
}

function kimiLinear(config: Config): Architecture {
  const stack = new Stack(config, { epsilon: 1e-5 });
  config.choice("mla_use_nope", [true], true);
  config.choice("attention_bias", [false], false);
  const shape = readLatentShape(config);
  const scale = (shape.keySize + shape.ropeSize) ** -0.5;
  const latent: BlockBuilder = (shard, layer, norm) =>
    new LatentAttention(shard, { name: `${layer}.self_attn`, norm, hidden: stack.hidden, shape, scale });
  // The config counts layers from 1.
  const isListed = (layer: number): boolean =>
    config
      .section("linear_attn_config")
      .list("kda_layers")
      .includes(layer + 1);
  const recurrent = readRecurrentLayers(config, stack.layerCount, isListed);
  const denseLayers = config.count("first_k_dense_replace", 1, { least: 0 });
  const isDense = (layer: number): boolean =>
    config.has("mlp_layer_types") ? config.list("mlp_layer_types")[layer] === "dense" : layer < denseLayers;
  const delta = deltaNet(stack);
  const facts = { heads: shape.heads, maxPositions: config.count("model_max_length", 2 ** 20) };
  return stack.architecture(facts, (layer) => [
    recurrent[layer] ? delta : latent,
    isDense(layer) ? denseMlp(stack) : experts(stack),
  ]);
}

export const FAMILIES: Families = { kimi_linear: kimiLinear };
