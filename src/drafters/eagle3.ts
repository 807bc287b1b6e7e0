import { llamaAttention, llamaBiases, llamaMlp } from "../architectures/llama.js";
import { Stack } from "../architectures/stack.js";
import type { Config } from "../checkpoint/config.js";
import { readFloats } from "../checkpoint/stored-tensor.js";
import { UserError } from "../errors.js";
import type { Decoder } from "../layers/decoder.js";
import type { Shard } from "../layers/shard.js";
import { Embedding, rowsOnRank } from "../layers/vocabulary.js";
import type { Tensor } from "../program/ops.js";
import { sliceColumns } from "../program/tensors.js";
import { type Head, joinRows, replicatedLinear } from "./head.js";

/** `t2d` says what `d2t` does. */
export const EAGLE3_SKIPPED = /^t2d$|\.rotary_emb\./;

const TAPS_KEY = "eagle_aux_hidden_state_layer_ids";

/** The layers whose inputs the head reads: an early, a middle and a late one, unless its config names them. */
function readTaps(config: Config, layerCount: number): number[] {
  const owner = [config, config.section("eagle_config")].find((section) => section.has(TAPS_KEY));
  if (!owner) return [Math.min(2, layerCount), layerCount >> 1, Math.max(0, layerCount - 3)];
  const taps = owner.list(TAPS_KEY) as number[];
  if (taps.length > 0 && taps.every((tap) => Number.isInteger(tap) && tap >= 0 && tap <= layerCount)) return taps;
  throw owner.error(TAPS_KEY, `must list layers from 0 to the model's ${layerCount}`);
}

/** For each of the model's tokens, its row of the head's smaller `lm_head`, or -1. `d2t` holds token minus row. */
function readSources({ modules: { checkpoint } }: Shard, rows: number, tokens: number): Int32Array {
  checkpoint.suggest("d2t", { dtype: "F32", shape: [rows], mean: 0, deviation: 0 });
  const sources = new Int32Array(tokens).fill(-1);
  for (const [row, offset] of readFloats(checkpoint.take("d2t", ["I64", "F32"], [rows])).entries()) {
    if (sources[row + offset] !== -1) {
      throw new UserError(`Tensor d2t gives row ${row} the token ${row + offset}, which is taken or does not exist`);
    }
    sources[row + offset] = row;
  }
  return sources;
}

function buildSampler(shard: Shard, stack: Stack, rows: number, tokens: number): Head["sample"] {
  const { modules, group } = shard;
  const norm = stack.norm(shard, "norm");
  const weights = shard.weights.linear(rowsOnRank(modules.head("lm_head", { rows, columns: stack.hidden }), group));
  const whole = rows === tokens && !modules.checkpoint.has("d2t");
  const sources = whole ? undefined : shard.memory.integers(readSources(shard, rows, tokens));
  return (recorder, output) => {
    const part = recorder.linear({ extent: "outputs", input: recorder.selectOutputs(output), norm, ...weights }, "f32");
    const input = recorder.allGather(part, group.size);
    const logits = sources ? recorder.activation(input.rows, tokens, "f32") : input;
    if (sources) recorder.add({ op: "spreadLogits", input, sources, output: sliceColumns(logits, 0, tokens) });
    recorder.sample(logits, tokens);
  };
}

/**
 * One Llama layer whose attention reads the next token's embedding beside the features. The speculators library
 * keeps that layer's config in a section, and calls it `layers.0`; SpecForge and the authors do neither.
 */
export function eagle3Head(shard: Shard, whole: Config, { vocabulary, layerRange }: Decoder): Head {
  const config = whole.has("transformer_layer_config") ? whole.section("transformer_layer_config") : whole;
  const { modules } = shard;
  const stack = new Stack(config);
  const width = stack.hidden;
  const ownsEmbedding = modules.has("embed_tokens");
  config.choice("num_hidden_layers", [1]);
  config.choice("vocab_size", [vocabulary.size]);
  if (whole.count("target_hidden_size", width) !== vocabulary.width || (!ownsEmbedding && width !== vocabulary.width)) {
    throw config.error("hidden_size", `is for another model than this one, whose width is ${vocabulary.width}`);
  }
  const taps = readTaps(whole, layerRange.end);
  const normalizesResidual = whole.flag("norm_before_residual", false);

  const layer = modules.has("layers.0.hidden_norm") ? "layers.0" : "midlayer";
  const [embeddingNorm, hiddenNorm, mlpNorm] = ["input_layernorm", "hidden_norm", "post_attention_layernorm"].map(
    (module) => stack.norm(shard, `${layer}.${module}`),
  );
  const fusion = replicatedLinear(
    shard,
    modules.linear("fc", { rows: width, columns: taps.length * vocabulary.width }, false),
  );
  const embedding = ownsEmbedding
    ? new Embedding(shard, { embedding: modules.table("embed_tokens", { rows: vocabulary.size, columns: width }) })
    : vocabulary;
  const attention = llamaAttention(stack, { biases: llamaBiases(config), inputs: 2 }).withWindow(0)(shard, layer);
  const mlp = llamaMlp(stack)(shard, layer, mlpNorm);

  return {
    width,
    fromModel: (recorder, streams) =>
      fusion.forward(recorder, joinRows(recorder, vocabulary.width, ...taps.map((tap): [Tensor] => [streams[tap]]))),
    fromOutput: (_, output) => output,
    advance(recorder, features): Tensor {
      const input = joinRows(recorder, width, [embedding.embed(recorder, true), embeddingNorm], [features, hiddenNorm]);
      const residual = normalizesResidual ? joinRows(recorder, width, [features, hiddenNorm]) : features;
      return mlp.forward(recorder, attention.forward(recorder, residual, 1, input), 1);
    },
    sample: buildSampler(shard, stack, whole.count("draft_vocab_size", vocabulary.size), vocabulary.size),
  };
}
