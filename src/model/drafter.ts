import type { Architecture } from "../architectures/architecture.js";
import { readArchitecture } from "../architectures/registry.js";
import type { Checkpoint } from "../checkpoint/checkpoint.js";
import { Config } from "../checkpoint/config.js";
import { type Drafter, lookupDrafter, modelDrafter } from "../drafters/drafter.js";
import { EAGLE3_SKIPPED, eagle3Head } from "../drafters/eagle3.js";
import { headDrafter } from "../drafters/head.js";
import { mtpHead } from "../drafters/mtp.js";
import { UserError } from "../errors.js";
import type { Decoder } from "../layers/decoder.js";
import type { Shard } from "../layers/shard.js";
import type { Format } from "../quant/format.js";
import { ATTENTION_SCALE_NAMES } from "../quant/kv-scales.js";
import { recognizeFormat } from "../quant/recognize.js";
import type { Transfer } from "../quant/transfer.js";
import type { ModelPlan, ModelSource } from "./api.js";
import { readingFrom } from "./shard.js";

/** The model that is drafted for. */
export interface Target {
  plan: ModelPlan;
  architecture: Architecture;
  format: Format;
  shard: Shard;
  decoder: Decoder;
}

function buildMtp({ plan, architecture, shard, decoder }: Target): Drafter {
  if (!architecture.buildMtp) throw new UserError("The model has no MTP layer. Use ngram, eagle3 or draft_model.");
  return headDrafter(shard, plan.limits.sequences, mtpHead(shard, decoder.vocabulary, architecture.buildMtp(shard)));
}

function buildEagle3({ plan, decoder }: Target, shard: Shard, config: Config): Drafter {
  const head = eagle3Head(shard, config, decoder);
  shard.modules.checkpoint.refuseUnused([EAGLE3_SKIPPED, ATTENTION_SCALE_NAMES]);
  return headDrafter(shard, plan.limits.sequences, head);
}

function buildDraftModel({ plan, decoder }: Target, shard: Shard, config: Config): Drafter {
  const { vocabularySize, learnedPositions, maxPositions, skipped, build } = readArchitecture(config);
  if (vocabularySize !== decoder.vocabulary.size) {
    throw new UserError(
      `The draft model has ${vocabularySize} tokens, but must share the model's ${decoder.vocabulary.size}`,
    );
  }
  if (learnedPositions && maxPositions < plan.maxModelLength) {
    throw new UserError(`The draft model has ${maxPositions} learned positions. Lower --max-model-len to that.`);
  }
  const drafter = modelDrafter(build(shard));
  shard.modules.checkpoint.refuseUnused([skipped, ATTENTION_SCALE_NAMES]);
  return drafter;
}

/** The drafter that the plan asks for, if any, and all the weights to load, the model's too. */
export async function buildDrafter(
  target: Target,
  open: (source: ModelSource) => Promise<Checkpoint>,
): Promise<{ drafter?: Drafter; transfers: Transfer[] }> {
  const { speculation, drafter: source, dtype, quantize } = target.plan;
  const { transfers } = target.shard.weights;
  if (!speculation) return { transfers };
  const { method, most } = speculation;
  try {
    if (!source) return { drafter: method === "mtp" ? buildMtp(target) : lookupDrafter(most), transfers };
    const config = new Config(source.config);
    // A head is read for every draft, and its rounding can cost only acceptance.
    const narrow = speculation.quantize || (method === "eagle3" && (quantize || Boolean(target.format.quantized)));
    const shard = {
      ...target.shard,
      ...readingFrom(await open(source), recognizeFormat(config), target.shard.memory, { dtype, quantize: narrow }),
    };
    const drafter = (method === "eagle3" ? buildEagle3 : buildDraftModel)(target, shard, config);
    for (const note of shard.modules.notes) target.shard.modules.notes.add(note);
    return { drafter, transfers: [...transfers, ...shard.weights.transfers] };
  } catch (cause) {
    throw cause instanceof UserError ? new UserError(`--speculative-config: ${cause.message}`, { cause }) : cause;
  }
}
