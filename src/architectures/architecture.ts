import type { Config } from "../checkpoint/config.js";
import type { Decoder, DecoderLayer } from "../layers/decoder.js";
import type { Shard } from "../layers/shard.js";
import { type Norm, ROW_GROUP } from "../program/ops.js";
import type { StoredLinear } from "../quant/stored-linear.js";

/** A layer that was trained with the model to predict one token further. */
export interface MtpLayer {
  embeddingNorm: Norm;
  hiddenNorm: Norm;
  /** From what those two give, side by side. */
  projection: StoredLinear;
  blocks: DecoderLayer;
  finalNorm: Norm;
}

/** A model as its config describes it. Reading it checks the whole config, before any weight is touched. */
export interface Architecture {
  vocabularySize: number;
  maxPositions: number;
  /** Positions come from a table, so the context cannot be longer than `maxPositions`. */
  learnedPositions: boolean;
  heads: number;
  /** Tensors that checkpoints carry and the model does not need. */
  skipped: RegExp;
  build(shard: Shard): Decoder;
  /** For a family whose checkpoints carry one. */
  buildMtp?(shard: Shard): MtpLayer;
}

/** By `model_type`. Octavo serves those that any file of this folder exports as `FAMILIES`. */
export type Families = Record<string, (config: Config) => Architecture>;

export const LAYER_LIMIT = { most: 1024 };
export const HEAD_LIMIT = { most: 1024 };

const LAYER_TYPES = ["linear_attention", "full_attention"];

/** For a hybrid: whether each layer is recurrent. `byDefault` serves a config that has no `layer_types`. */
export function readRecurrentLayers(config: Config, count: number, byDefault: (layer: number) => boolean): boolean[] {
  if (!config.has("layer_types")) return Array.from({ length: count }, (_, layer) => byDefault(layer));
  const types = config.list("layer_types").slice(0, count);
  if (types.length === count && types.every((type) => LAYER_TYPES.includes(type as string))) {
    return types.map((type) => type === LAYER_TYPES[0]);
  }
  throw config.error("layer_types", `must say ${LAYER_TYPES.join(" or ")} for each of ${count} layers`);
}

/** Norms and heads span whole rows, which rules out padding them to the kernels' multiple. */
export function checkWidth(config: Config, key: string, width: number, what = "a width"): number {
  if (width % ROW_GROUP === 0) return width;
  throw config.error(key, `gives ${what} of ${width}, which is not a multiple of ${ROW_GROUP}`);
}
