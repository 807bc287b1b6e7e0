import type { Matrix, Tensor } from "./operands.js";

/** Writes the step's new tokens into the history, then output = gain · table[token] + positions[position]. */
export interface EmbedOp {
  op: "embed";
  /** i32 [slots, longest sequence]. */
  history: Tensor;
  /** Row r is token `firstToken + r`. A token outside the table gives zeros. */
  table: Matrix;
  firstToken: number;
  gain: number;
  positions?: Matrix;
  /** Each row takes the token and the position after its own. */
  ahead?: boolean;
  output: Tensor;
}

/** Writes the step's new tokens into the history, for a stage that samples but does not embed. */
export interface RecordTokensOp {
  op: "recordTokens";
  history: Tensor;
}

/** Copies the token row that each of the step's outputs names. */
export interface SelectOutputsOp {
  op: "selectOutputs";
  input: Tensor;
  output: Tensor;
}
