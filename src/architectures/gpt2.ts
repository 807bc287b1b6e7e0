import type { Config } from "../checkpoint/config.js";
import { Attention, type HeadShape, type QueryKeyValue, stackedHeads } from "../layers/attention.js";
import { Decoder, type DecoderLayer } from "../layers/decoder.js";
import { ACTIVATIONS, Mlp } from "../layers/mlp.js";
import { layerNorm } from "../layers/norm.js";
import type { Shard } from "../layers/shard.js";
import { Vocabulary } from "../layers/vocabulary.js";
import type { StoredLinear } from "../quant/stored-linear.js";
import { type Architecture, checkWidth, type Families, HEAD_LIMIT, LAYER_LIMIT } from "./architecture.js";

/** How a family that uses GPT-2's tensor names differs from it. */
export interface GptVariant {
  /** Matrices are stored [in, out]. */
  transposed: boolean;
  /** All queries share one key and one value. */
  multiQuery: boolean;
  /** Scores are also divided by the layer's number, counted from 1. */
  scaleByDepth?: boolean;
  /** Finds the heads in `c_attn`. */
  findHeads(source: StoredLinear, shape: HeadShape): QueryKeyValue;
}

export function gptFamily(config: Config, variant: GptVariant): Architecture {
  const { transposed, multiQuery, scaleByDepth, findHeads } = variant;
  const hidden = config.count("n_embd");
  const width = config.count("n_inner", 4 * hidden);
  const heads = config.count("n_head", undefined, HEAD_LIMIT);
  const headSize = checkWidth(config, "n_head", hidden / heads, "a head size");
  const shape = { heads, kvHeads: multiQuery ? 1 : heads, headSize };
  const layerCount = config.count("n_layer", undefined, LAYER_LIMIT);
  const vocabularySize = config.count("vocab_size");
  const maxPositions = config.count("n_positions");
  const epsilon = config.positive("layer_norm_epsilon", 1e-5);
  const activation = config.lookUp("activation_function", ACTIVATIONS, "gelu_new");
  const tied = config.flag("tie_word_embeddings", true);
  const scale = config.flag("scale_attn_weights", true) ? headSize ** -0.5 : 1;

  function buildLayer(shard: Shard, prefix: string, layer: number): DecoderLayer {
    const linear = (name: string, rows: number, columns: number): StoredLinear =>
      shard.modules.linear(`${prefix}.${name}`, { rows, columns, transposed }, true);
    const attention = new Attention(shard, {
      name: `${prefix}.attn`,
      ...shape,
      norm: layerNorm(shard, `${prefix}.ln_1`, hidden, epsilon),
      qkv: findHeads(linear("attn.c_attn", hidden + 2 * shape.kvHeads * headSize, hidden), shape),
      output: linear("attn.c_proj", hidden, hidden),
      scale: scaleByDepth ? scale / (layer + 1) : scale,
      window: 0,
    });
    const mlp = new Mlp(shard, {
      norm: layerNorm(shard, `${prefix}.ln_2`, hidden, epsilon),
      activation,
      inputs: [{ source: linear("mlp.c_fc", width, hidden) }],
      down: linear("mlp.c_proj", hidden, width),
    });
    return [attention, mlp];
  }

  function build(shard: Shard): Decoder {
    const root = shard.modules.has("wte") ? "" : "transformer.";
    const vocabulary = new Vocabulary(shard, {
      embedding: shard.modules.table(`${root}wte`, { rows: vocabularySize, columns: hidden }),
      positions: shard.modules.table(`${root}wpe`, { rows: maxPositions, columns: hidden }),
      finalNorm: layerNorm(shard, `${root}ln_f`, hidden, epsilon),
      tied,
    });
    return new Decoder(shard, vocabulary, layerCount, (owner, layer) => buildLayer(owner, `${root}h.${layer}`, layer));
  }

  // Old checkpoints store the causal mask under the name of a bias.
  const skipped = /\.attn\.(masked_)?bias$/;
  return { vocabularySize, maxPositions, learnedPositions: true, heads, skipped, build };
}

function gpt2(config: Config): Architecture {
  const scaleByDepth = config.flag("scale_attn_by_inverse_layer_idx", false);
  return gptFamily(config, { transposed: true, multiQuery: false, scaleByDepth, findHeads: stackedHeads });
}

export const FAMILIES: Families = { gpt2 };
