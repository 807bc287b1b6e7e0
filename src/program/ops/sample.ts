import type { Tensor } from "./operands.js";

/**
 * Writes one result for each output of the step, and each drawn token into the history after its row's position.
 * Where that replaces a draft, the result and the device's record for the slot say whether the two were equal.
 *
 * A draw applies, in order: allowed tokens and the mask, logit biases, the repetition penalty (prompt and reply),
 * frequency and presence penalties (reply only), temperature, min-p, top-k, then top-p over what is left; ties at a
 * cut are kept. The op leaves the logits as they are.
 * It takes the largest logit / temperature + noise(seed, the row's position, token). Temperature 0 takes the largest
 * logit. Equal values go to the lower id. Logprobs and ranks come from the logits as given.
 */
export interface SampleOp {
  op: "sample";
  /** f32. Columns from `vocabulary` on are padding. */
  logits: Tensor;
  vocabulary: number;
  history: Tensor;
}
