import type { Tensor } from "../program/ops.js";
import type { Recorder } from "../program/recorder.js";
import type { Vocabulary } from "./vocabulary.js";

/** Something that adds to the residual stream. */
export interface Block {
  /** hidden + gain · block(norm(hidden)), on every rank. */
  forward(recorder: Recorder, hidden: Tensor, gain: number): Tensor;
}

/** The block that mixes tokens, then the one that mixes channels. */
export type DecoderLayer = readonly Block[];

/** One rank's part of a decoder-only transformer. */
export class Decoder {
  constructor(
    private readonly vocabulary: Vocabulary,
    private readonly layers: readonly DecoderLayer[],
    /** Multiplies what each block adds to the residual stream. */
    private readonly branchGain = 1,
  ) {}

  forward(recorder: Recorder): void {
    let hidden = this.vocabulary.embed(recorder);
    for (const block of this.layers.flat()) hidden = block.forward(recorder, hidden, this.branchGain);
    this.vocabulary.sample(recorder, hidden);
  }
}
