import type { Config } from "../checkpoint/config.js";
import { Attention, type HeadShape, type QueryKeyValue, stackedHeads } from "../layers/attention.js";
import { Decoder, type DecoderLayer } from "../layers/decoder.js";
import { ACTIVATIONS, type ChannelRows, Mlp } from "../layers/mlp.js";
import { Moe, type MoeSpec } from "../layers/moe.js";
import { rmsNorm } from "../layers/norm.js";
import { readRope } from "../layers/rope.js";
import type { Shard } from "../layers/shard.js";
import { Vocabulary } from "../layers/vocabulary.js";
import type { Norm, Rope } from "../program/ops.js";
import type { ModuleReader, StoredLinear } from "../quant/reader.js";
import { type Architecture, checkWidth, HEAD_LIMIT, LAYER_LIMIT } from "./architecture.js";

/** How a family that uses Llama's tensor names differs from it. */
export interface LlamaVariant {
  biases?: { qkv?: boolean; output?: boolean; mlp?: boolean };
  /** What the family's config means by leaving a key out. */
  defaults?: { headSize?: number; maxPositions?: number };
  /** RMS norms on each head's query and key. */
  headNorms?: boolean;
  /** How many keys a query sees; 0 means all. */
  window?: (layer: number) => number;
  /** A layer's experts, or nothing where it has a plain MLP. */
  experts?: (layer: number) => Pick<MoeSpec, "routing" | "width"> | undefined;
  gains?: { embedding: number; scores: number; branch: number; logits: number };
}

function readHeads(config: Config, hidden: number, defaultSize?: number): HeadShape {
  const heads = config.count("num_attention_heads", undefined, HEAD_LIMIT);
  const kvHeads = config.count("num_key_value_heads", heads);
  if (heads % kvHeads !== 0)
    throw config.error("num_key_value_heads", `is ${kvHeads}, which does not divide ${heads} heads`);
  const headSize = config.count("head_dim", defaultSize ?? hidden / heads, HEAD_LIMIT);
  const sizeKey = config.has("head_dim") ? "head_dim" : "num_attention_heads";
  return { heads, kvHeads, headSize: checkWidth(config, sizeKey, headSize, "a head size") };
}

type ReadProjection = (name: string, rows: number) => StoredLinear;

function readQkv(modules: ModuleReader, prefix: string, shape: HeadShape, read: ReadProjection): QueryKeyValue {
  const [queries, keys] = [shape.heads * shape.headSize, shape.kvHeads * shape.headSize];
  if (modules.has(`${prefix}.qkv_proj`)) return stackedHeads(read(`${prefix}.qkv_proj`, queries + 2 * keys), shape);
  return [
    { source: read(`${prefix}.q_proj`, queries) },
    { source: read(`${prefix}.k_proj`, keys) },
    { source: read(`${prefix}.v_proj`, keys) },
  ];
}

function readGateUp(modules: ModuleReader, prefix: string, width: number, read: ReadProjection): ChannelRows[] {
  if (!modules.has(`${prefix}.gate_up_proj`)) {
    return [{ source: read(`${prefix}.gate_proj`, width) }, { source: read(`${prefix}.up_proj`, width) }];
  }
  const source = read(`${prefix}.gate_up_proj`, 2 * width);
  return [{ source }, { source, firstRow: width }];
}

export function llamaFamily(config: Config, variant: LlamaVariant): Architecture {
  const { biases = {}, defaults = {}, gains } = variant;
  const hidden = checkWidth(config, "hidden_size", config.count("hidden_size"));
  const vocabularySize = config.count("vocab_size");
  const shape = readHeads(config, hidden, defaults.headSize);
  const layerCount = config.count("num_hidden_layers", undefined, LAYER_LIMIT);
  const windows = Array.from({ length: layerCount }, (_, layer) => variant.window?.(layer) ?? 0);
  const experts = windows.map((_, layer) => variant.experts?.(layer));
  const width = experts.every(Boolean) ? 0 : config.count("intermediate_size");
  const epsilon = config.positive("rms_norm_eps", 1e-6);
  const activation = config.lookUp("hidden_act", ACTIVATIONS, "silu");
  const tied = config.flag("tie_word_embeddings", false);
  const table = readRope(
    config,
    shape.headSize,
    config.count("max_position_embeddings", defaults.maxPositions ?? 2048),
  );

  function buildLayer(shard: Shard, rope: Rope, layer: number): DecoderLayer {
    const { modules } = shard;
    const prefix = `model.layers.${layer}`;
    const name = `${prefix}.self_attn`;
    const projection =
      (bias = false): ReadProjection =>
      (module, rows) =>
        modules.linear(module, { rows, columns: hidden }, bias);
    const back = (module: string, columns: number, bias = false): StoredLinear =>
      modules.linear(module, { rows: hidden, columns }, bias);
    const headNorm = (module: string): Norm | undefined =>
      variant.headNorms ? rmsNorm(shard, `${name}.${module}`, shape.headSize, epsilon) : undefined;
    const attention = new Attention(shard, {
      name,
      ...shape,
      norm: rmsNorm(shard, `${prefix}.input_layernorm`, hidden, epsilon),
      qkv: readQkv(modules, name, shape, projection(biases.qkv)),
      output: back(`${name}.o_proj`, shape.heads * shape.headSize, biases.output),
      queryNorm: headNorm("q_norm"),
      keyNorm: headNorm("k_norm"),
      rope,
      scale: gains?.scores ?? shape.headSize ** -0.5,
      window: windows[layer],
    });
    const norm = rmsNorm(shard, `${prefix}.post_attention_layernorm`, hidden, epsilon);
    if (experts[layer]) return [attention, new Moe(shard, { name: `${prefix}.mlp`, norm, hidden, ...experts[layer] })];
    const mlp = new Mlp(shard, {
      norm,
      activation,
      inputs: readGateUp(modules, `${prefix}.mlp`, width, projection(biases.mlp)),
      down: back(`${prefix}.mlp.down_proj`, width, biases.mlp),
    });
    return [attention, mlp];
  }

  function build(shard: Shard): Decoder {
    const vocabulary = new Vocabulary(shard, {
      embedding: shard.modules.table("model.embed_tokens", { rows: vocabularySize, columns: hidden }),
      embeddingGain: gains?.embedding,
      finalNorm: rmsNorm(shard, "model.norm", hidden, epsilon),
      tied,
      logitGain: gains?.logits,
    });
    const rope = { frequencies: shard.memory.floats(table.frequencies), gain: table.gain };
    return new Decoder(shard, vocabulary, layerCount, (owner, layer) => buildLayer(owner, rope, layer), gains?.branch);
  }

  const skipped = /\.rotary_emb\.(inv_freq|cos_cached|sin_cached)$/;
  return {
    vocabularySize,
    maxPositions: table.maxPositions,
    learnedPositions: false,
    heads: shape.heads,
    skipped,
    build,
  };
}

export function llamaBiases(config: Config): LlamaVariant["biases"] {
  const attention = config.flag("attention_bias", false);
  return { qkv: attention, output: attention, mlp: config.flag("mlp_bias", false) };
}

export function llama(config: Config): Architecture {
  return llamaFamily(config, { biases: llamaBiases(config) });
}
