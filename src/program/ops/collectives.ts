import type { Tensor } from "./operands.js";

/** Sums live token rows over all ranks, in place. Every rank ends with the same bits. */
export interface AllReduceOp {
  op: "allReduce";
  /** No gap between rows. */
  tensor: Tensor;
}

/** Sets each rank's live output rows side by side, in rank order. */
export interface AllGatherOp {
  op: "allGather";
  /** f32, with no gap between rows. */
  input: Tensor;
  output: Tensor;
}
