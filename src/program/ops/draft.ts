/**
 * The ops of drafters. An output is its sequence's last draw if it draws, every draft up to its row was accepted,
 * and the draft after it, if any, was not. Ops that speak of it must follow the sample op.
 */

import type { Norm, Tensor } from "./operands.js";

/** A lookup compares no more tokens than this. */
export const LONGEST_MATCH = 32;

/**
 * After each last draw, finds the longest run that ends both with the drawn token and earlier in the history, the
 * latest of equals. Writes its length to the output's result, and the `count` tokens that followed it after the
 * drawn one, as far as the history has room. If they reach the drawn token, they repeat.
 * With no match they are all the drawn token. They are never left as they were: draws after a rejected draft race
 * with its replacement, so what they leave in the history may differ between ranks.
 */
export interface LookUpDraftsOp {
  op: "lookUpDrafts";
  history: Tensor;
  count: number;
}

/** output = norm(input), or a copy with no norm. */
export interface CopyRowsOp {
  op: "copyRows";
  /**
   * `across`: each token row to the same row. `keep`: the token row of each last draw to the row of its sequence's
   * slot. `recall`: that slot's row to each token row.
   */
  route: "across" | "keep" | "recall";
  input: Tensor;
  /** RMS only. */
  norm?: Norm;
  /** Of the input's type and width. */
  output: Tensor;
}

/** Widens each output's logits from a drafter's vocabulary to the model's: output[t] = input[sources[t]]. */
export interface SpreadLogitsOp {
  op: "spreadLogits";
  /** f32. */
  input: Tensor;
  /** i32 [1, output.columns]. An entry that is no column of the input gives -Infinity. */
  sources: Tensor;
  /** f32. */
  output: Tensor;
}
