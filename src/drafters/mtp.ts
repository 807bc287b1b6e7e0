import type { MtpLayer } from "../architectures/architecture.js";
import type { Shard } from "../layers/shard.js";
import type { Vocabulary } from "../layers/vocabulary.js";
import type { Tensor } from "../program/ops.js";
import { type Head, joinRows, replicatedLinear } from "./head.js";

/** A model's own multi-token prediction layer. Its features are normalised states, and it shares the vocabulary. */
export function mtpHead(shard: Shard, vocabulary: Vocabulary, layer: MtpLayer): Head {
  const { width } = vocabulary;
  const projection = replicatedLinear(shard, layer.projection);
  return {
    width,
    fromModel: (recorder, streams) => joinRows(recorder, width, [streams.at(-1) as Tensor, vocabulary.finalNorm]),
    fromOutput: (recorder, output) => joinRows(recorder, width, [output, layer.finalNorm]),
    advance(recorder, features): Tensor {
      const next = vocabulary.embed(recorder, true);
      const joined = joinRows(recorder, width, [next, layer.embeddingNorm], [features, layer.hiddenNorm]);
      const hidden = projection.forward(recorder, joined);
      return layer.blocks.reduce((stream, block) => block.forward(recorder, stream, 1), hidden);
    },
    sample: (recorder, output) => vocabulary.sample(recorder, output, layer.finalNorm),
  };
}
