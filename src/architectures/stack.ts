import type { Config } from "../checkpoint/config.js";
import { type Block, Decoder, type DecoderLayer } from "../layers/decoder.js";
import { Moe, type MoeSpec } from "../layers/moe.js";
import { rmsNorm } from "../layers/norm.js";
import type { Shard } from "../layers/shard.js";
import { Vocabulary } from "../layers/vocabulary.js";
import type { Norm } from "../program/ops.js";
import { type Architecture, checkWidth, LAYER_LIMIT, type MtpLayer } from "./architecture.js";

/** Builds one block of the layer called `layer`, with the norm that comes before the block. */
export type BlockBuilder = (shard: Shard, layer: string, norm: Norm) => Block;

/** What mixes tokens, then what mixes channels. */
export type LayerPlan = readonly [BlockBuilder, BlockBuilder];

/** A layer's experts, and the module of the layer that holds them: by default `mlp`. */
export type ExpertsPlan = Omit<MoeSpec, "name" | "norm" | "hidden"> & { module?: string };

export interface StackVariant {
  /** The module that holds everything but the head. */
  root?: (shard: Shard) => string;
  /** Added to every weight of a norm. */
  normOffset?: number;
  /** What the family's config means by leaving a key out. */
  epsilon?: number;
  tied?: boolean;
  gains?: { embedding: number; branch: number; logits: number };
}

const LAYER_NORMS = ["input_layernorm", "post_attention_layernorm"];
const ROPE_TABLES = /\.rotary_emb\.(inv_freq|cos_cached|sin_cached)$/;

/** The frame that Llama and its descendants share: an embedding, layers of two blocks behind RMS norms, and a head. */
export class Stack {
  readonly hidden: number;
  readonly layerCount: number;
  readonly epsilon: number;

  constructor(
    readonly config: Config,
    private readonly variant: StackVariant = {},
  ) {
    this.hidden = checkWidth(config, "hidden_size", config.count("hidden_size"));
    this.layerCount = config.count("num_hidden_layers", undefined, LAYER_LIMIT);
    this.epsilon = config.positive("rms_norm_eps", variant.epsilon ?? 1e-6);
  }

  norm(shard: Shard, module: string, width = this.hidden): Norm {
    return rmsNorm(shard, module, width, this.epsilon, this.variant.normOffset);
  }

  experts({ module = "mlp", ...spec }: ExpertsPlan): BlockBuilder {
    return (shard, layer, norm) => new Moe(shard, { ...spec, name: `${layer}.${module}`, norm, hidden: this.hidden });
  }

  layer(shard: Shard, name: string, plan: LayerPlan): DecoderLayer {
    return plan.map((build, index) => build(shard, name, this.norm(shard, `${name}.${LAYER_NORMS[index]}`)));
  }

  /** The tensors of the layers that are stored behind the model's own, to predict further tokens. */
  predictors(): RegExp {
    const count = this.config.count("num_nextn_predict_layers", 1, { least: 0, most: 16 });
    const layers = Array.from({ length: count }, (_, index) => this.layerCount + index);
    return new RegExp(`^model\\.layers\\.(${layers.join("|")})\\.`);
  }

  /** `names` are modules inside `root`. */
  mtp(
    shard: Shard,
    root: string,
    names: Omit<Record<keyof MtpLayer, string>, "blocks">,
    blocks: DecoderLayer,
  ): MtpLayer {
    const norm = (module: string): Norm => this.norm(shard, `${root}.${module}`);
    return {
      embeddingNorm: norm(names.embeddingNorm),
      hiddenNorm: norm(names.hiddenNorm),
      projection: shard.modules.head(`${root}.${names.projection}`, { rows: this.hidden, columns: 2 * this.hidden }),
      blocks,
      finalNorm: norm(names.finalNorm),
    };
  }

  /** Plans every layer now, so that a fault in the config shows before any weight is read. */
  architecture(
    facts: Pick<Architecture, "maxPositions" | "heads" | "buildMtp"> & { skipped?: RegExp },
    planLayer: (layer: number) => LayerPlan,
  ): Architecture {
    const { config, variant, hidden, layerCount } = this;
    const vocabularySize = config.count("vocab_size");
    const tied = config.flag("tie_word_embeddings", variant.tied ?? false);
    const plans = Array.from({ length: layerCount }, (_, layer) => planLayer(layer));
    const build = (shard: Shard): Decoder => {
      const root = variant.root?.(shard) ?? "model";
      const vocabulary = new Vocabulary(shard, {
        embedding: shard.modules.table(`${root}.embed_tokens`, { rows: vocabularySize, columns: hidden }),
        embeddingGain: variant.gains?.embedding,
        finalNorm: this.norm(shard, `${root}.norm`),
        tied,
        logitGain: variant.gains?.logits,
      });
      const buildLayer = (owner: Shard, layer: number): DecoderLayer =>
        this.layer(owner, `${root}.layers.${layer}`, plans[layer]);
      return new Decoder(shard, vocabulary, layerCount, buildLayer, variant.gains?.branch);
    };
    const skipped = facts.skipped ? new RegExp(`${ROPE_TABLES.source}|${facts.skipped.source}`) : ROPE_TABLES;
    return { ...facts, vocabularySize, learnedPositions: false, skipped, build };
  }
}
