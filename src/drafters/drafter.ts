import type { Decoder } from "../layers/decoder.js";
import type { Tensor } from "../program/ops.js";
import type { Recorder } from "../program/recorder.js";

/**
 * Guesses the tokens after each sequence's last draw, and leaves them in the history for the next step to verify.
 * Its caches are rows of the model's own pools, so they are shared, evicted and rolled back with the model's.
 */
export interface Drafter {
  /** Records what follows the sample op in each of the model's steps. `streams` is what `Decoder.run` returned. */
  follow(recorder: Recorder, streams: readonly Tensor[]): void;
  /** Records a pass that draws one draft for each sequence, from one row at the position before it. */
  draft?(recorder: Recorder): void;
  /** Records the end of a pass that another follows. */
  prepareNext?(recorder: Recorder): void;
}

/** Continues an earlier occurrence of the sequence's last tokens. */
export function lookupDrafter(count: number): Drafter {
  return { follow: (recorder) => recorder.add({ op: "lookUpDrafts", history: recorder.history, count }) };
}

/** A smaller model. It reads every row that the large one does, so that its caches are never behind. */
export function modelDrafter(decoder: Decoder): Drafter {
  return { follow: (recorder) => void decoder.run(recorder), draft: (recorder) => void decoder.forward(recorder) };
}
