/** Qwen3-Next, and the text model of Qwen3.5: gated delta nets, with gated attention in every fourth layer. */

import type { Config } from "../checkpoint/config.js";
import { DeltaNet, type DeltaNetSpec, type DeltaShape } from "../layers/delta-net.js";
import type { HeadRows } from "../layers/head-rows.js";
import { rmsNorm } from "../layers/norm.js";
import type { Shard } from "../layers/shard.js";
import { DELTA_HEAD_SIZES, DELTA_TAPS } from "../program/ops.js";
import type { StoredLinear } from "../quant/stored-linear.js";
import { type Architecture, type Families, HEAD_LIMIT, readRecurrentLayers } from "./architecture.js";
import { llamaAttention, llamaBiases, llamaMlp } from "./llama.js";
import { QWEN_MAX_POSITIONS } from "./qwen2.js";
import { qwenExperts } from "./qwen3-moe.js";
import { type BlockBuilder, Stack } from "./stack.js";

type DeltaInputs = Pick<DeltaNetSpec, "queries" | "keys" | "values" | "gate" | "beta" | "decay">;
/** `wide` reads a projection that formats quantise, and `narrow` one that they seldom do. */
type Readers = Record<"wide" | "narrow", (module: string, rows: number) => StoredLinear>;

interface Generation {
  readInputs(shape: DeltaShape, readers: Readers): DeltaInputs;
  /** Absent in a dense model. */
  experts?: { normalize: boolean };
}

/** Each key head has its query, its key, then its heads' values and gates; and apart, their betas and decays. */
function groupedInputs({ heads, keyHeads, headSize }: DeltaShape, { wide, narrow }: Readers): DeltaInputs {
  const run = heads / keyHeads;
  const pitch = 2 * (1 + run) * headSize;
  const source = wide("in_proj_qkvz", keyHeads * pitch);
  const at = (head: number): HeadRows => ({ source, pitch, firstRow: head * headSize });
  const beta = { source: narrow("in_proj_ba", 2 * heads), pitch: 2 * run, run };
  return {
    queries: at(0),
    keys: at(1),
    values: { ...at(2), run },
    gate: { ...at(2 + run), run },
    beta,
    decay: { ...beta, firstRow: run },
  };
}

function flatInputs({ heads, keyHeads, headSize }: DeltaShape, { wide, narrow }: Readers): DeltaInputs {
  const source = wide("in_proj_qkv", (2 * keyHeads + heads) * headSize);
  const [queries, keys, values] = [0, 1, 2].map((kind) => ({ source, firstRow: kind * keyHeads * headSize }));
  const [beta, decay] = ["in_proj_b", "in_proj_a"].map((module) => ({ source: narrow(module, heads) }));
  return { queries, keys, values, gate: { source: wide("in_proj_z", heads * headSize) }, beta, decay };
}

function readDeltaShape(config: Config): DeltaShape {
  const heads = config.count("linear_num_value_heads", 32, HEAD_LIMIT);
  const keyHeads = config.count("linear_num_key_heads", 16);
  if (heads % keyHeads !== 0) {
    throw config.error("linear_num_key_heads", `is ${keyHeads}, which does not divide ${heads} heads`);
  }
  const headSize = config.choice("linear_key_head_dim", DELTA_HEAD_SIZES, 128);
  config.choice("linear_value_head_dim", [headSize], 128);
  config.choice("linear_conv_kernel_dim", [DELTA_TAPS], DELTA_TAPS);
  config.choice("hidden_act", ["silu", "swish"], "silu");
  return { heads, keyHeads, headSize };
}

function deltaNet({ config, hidden, epsilon }: Stack, generation: Generation): BlockBuilder {
  const shape = readDeltaShape(config);
  const [keyChannels, channels] = [shape.keyHeads * shape.headSize, shape.heads * shape.headSize];
  return (shard, layer, norm) => {
    const { modules } = shard;
    const name = `${layer}.linear_attn`;
    const taps = modules.vector(`${name}.conv1d.weight`, [2 * keyChannels + channels, 1, DELTA_TAPS], 1 / DELTA_TAPS);
    return new DeltaNet(shard, {
      ...shape,
      ...generation.readInputs(shape, {
        wide: (module, rows) => modules.linear(`${name}.${module}`, { rows, columns: hidden }, false),
        narrow: (module, rows) => modules.head(`${name}.${module}`, { rows, columns: hidden }),
      }),
      norm,
      convolutions: [0, 1, 2].map((kind) => taps.subarray(kind * keyChannels * DELTA_TAPS)),
      decayLog: modules.vector(`${name}.A_log`, shape.heads, -1),
      decayBias: modules.vector(`${name}.dt_bias`, shape.heads, -1),
      // The only norm of these models that has no offset.
      headNorm: rmsNorm(shard, `${name}.norm`, shape.headSize, epsilon),
      gateActivation: "silu",
      output: modules.linear(`${name}.out_proj`, { rows: hidden, columns: channels }, false),
    });
  };
}

function feedForward(stack: Stack, layer: number, generation: Generation): BlockBuilder {
  const experts = generation.experts && qwenExperts(stack.config, layer, generation.experts.normalize);
  if (!experts) return llamaMlp(stack);
  const width = stack.config.count("shared_expert_intermediate_size");
  return stack.experts({ ...experts, shared: { module: "shared_expert", width, gate: "shared_expert_gate" } });
}

const MTP = {
  embeddingNorm: "pre_fc_norm_embedding",
  hiddenNorm: "pre_fc_norm_hidden",
  projection: "fc",
  finalNorm: "norm",
};

/** A checkpoint that also sees images keeps the text model in a module, and its config in a section. */
function qwenHybrid(whole: Config, generation: Generation): Architecture {
  const config = whole.has("text_config") ? whole.section("text_config") : whole;
  const root = ({ modules }: Shard): string =>
    modules.has("model.language_model.embed_tokens") ? "model.language_model" : "model";
  const stack = new Stack(config, { root, normOffset: 1, tied: whole.flag("tie_word_embeddings", false) });
  const defaults = { headSize: 256, maxPositions: QWEN_MAX_POSITIONS, rotatedShare: 0.25 };
  const { withWindow, ...facts } = llamaAttention(stack, {
    biases: llamaBiases(config),
    headNorms: true,
    gated: true,
    defaults,
  });
  const interval = config.count("full_attention_interval", 4);
  const recurrent = readRecurrentLayers(config, stack.layerCount, (layer) => (layer + 1) % interval !== 0);
  const delta = deltaNet(stack, generation);
  const buildMtp: Architecture["buildMtp"] = (shard) =>
    stack.mtp(
      shard,
      "mtp",
      MTP,
      stack.layer(shard, "mtp.layers.0", [withWindow(0), feedForward(stack, 0, generation)]),
    );
  return stack.architecture({ ...facts, buildMtp, skipped: /^(mtp|model\.visual)\./ }, (layer) => [
    recurrent[layer] ? delta : withWindow(0),
    feedForward(stack, layer, generation),
  ]);
}

function qwen3Next(config: Config): Architecture {
  return qwenHybrid(config, { readInputs: groupedInputs, experts: { normalize: true } });
}

function qwen35(config: Config): Architecture {
  return qwenHybrid(config, { readInputs: flatInputs });
}

function qwen35Moe(config: Config): Architecture {
  return qwenHybrid(config, { readInputs: flatInputs, experts: { normalize: true } });
}

export const FAMILIES: Families = {
  qwen3_next: qwen3Next,
  qwen3_5: qwen35,
  qwen3_5_text: qwen35,
  qwen3_5_moe: qwen35Moe,
  qwen3_5_moe_text: qwen35Moe,
};
