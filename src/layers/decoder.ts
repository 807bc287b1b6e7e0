import type { Range } from "../checkpoint/range.js";
import { UserError } from "../errors.js";
import type { Tensor } from "../program/ops.js";
import type { Recorder } from "../program/recorder.js";
import type { RankGroup, Shard } from "./shard.js";
import type { Vocabulary } from "./vocabulary.js";

/** Something that adds to the residual stream. */
export interface Block {
  /** hidden + gain · block(norm(hidden)), on every rank. */
  forward(recorder: Recorder, hidden: Tensor, gain: number): Tensor;
}

/** The block that mixes tokens, then the one that mixes channels. */
export type DecoderLayer = readonly Block[];

/** Must allocate only through the shard that it is given, which is not the same for every layer. */
export type LayerBuilder = (shard: Shard, layer: number) => DecoderLayer;

/** As even as can be. Later stages get the shorter runs, since the last also has the head. */
function layersOfStage(layerCount: number, { rank, size }: RankGroup): Range {
  if (size > layerCount) {
    throw new UserError(`Each stage needs a layer. Lower --pipeline-parallel-size to ${layerCount} or less.`);
  }
  return { start: Math.ceil((rank * layerCount) / size), end: Math.ceil(((rank + 1) * layerCount) / size) };
}

/** One rank's part of a decoder-only transformer. */
export class Decoder {
  readonly layerRange: Range;
  private readonly stage: RankGroup;
  private readonly layers: DecoderLayer[] = [];

  constructor(
    shard: Shard,
    readonly vocabulary: Vocabulary,
    layerCount: number,
    buildLayer: LayerBuilder,
    /** Multiplies what each block adds to the residual stream. */
    private readonly branchGain = 1,
  ) {
    this.stage = shard.stage;
    this.layerRange = layersOfStage(layerCount, shard.stage);
    for (let layer = 0; layer < layerCount; layer++) {
      if (layer >= this.layerRange.start && layer < this.layerRange.end) this.layers.push(buildLayer(shard, layer));
      else if (shard.elsewhere) buildLayer(shard.elsewhere, layer);
    }
  }

  /** Runs the layers, and samples or hands over to the next stage. Returns what `run` does. */
  forward(recorder: Recorder): Tensor[] {
    const { vocabulary, stage } = this;
    const streams = this.run(recorder);
    const hidden = streams[streams.length - 1];
    if (stage.rank === stage.size - 1) vocabulary.sample(recorder, hidden);
    else recorder.send(hidden, stage.rank + 1);
    return streams;
  }

  /** Returns the residual stream before each layer, and after the last. */
  run(recorder: Recorder): Tensor[] {
    const { vocabulary, stage } = this;
    const [first, last] = [stage.rank === 0, stage.rank === stage.size - 1];
    let hidden = first ? vocabulary.embed(recorder) : recorder.receive(vocabulary.width, stage.rank - 1);
    if (last && !first) recorder.recordTokens();
    const streams = [hidden];
    for (const layer of this.layers) {
      for (const block of layer) hidden = block.forward(recorder, hidden, this.branchGain);
      streams.push(hidden);
    }
    return streams;
  }
}
