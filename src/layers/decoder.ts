import type { Recorder } from "../program/recorder.js";
import type { Attention } from "./attention.js";
import type { Mlp } from "./mlp.js";
import type { Vocabulary } from "./vocabulary.js";

export interface DecoderLayer {
  attention: Attention;
  mlp: Mlp;
}

/** One rank's part of a decoder-only transformer. */
export class Decoder {
  constructor(
    private readonly vocabulary: Vocabulary,
    readonly layers: readonly DecoderLayer[],
    /** Multiplies what each block adds to the residual stream. */
    private readonly branchGain = 1,
  ) {}

  forward(recorder: Recorder): void {
    let hidden = this.vocabulary.embed(recorder);
    this.layers.forEach(({ attention, mlp }, index) => {
      hidden = attention.forward(recorder, index, hidden, this.branchGain);
      hidden = mlp.forward(recorder, hidden, this.branchGain);
    });
    this.vocabulary.sample(recorder, hidden);
  }
}
