import type { Tensor } from "./operands.js";

/** A tensor group splits each layer of one stage. A pipeline group has one rank from each stage, in their order. */
export type GroupName = "tensor" | "pipeline";

/** Sums live token rows over the group's ranks, in place. Every rank ends with the same bits. */
export interface AllReduceOp {
  op: "allReduce";
  group: GroupName;
  /** No gap between rows. */
  tensor: Tensor;
}

/** Sets each rank's live output rows side by side, in rank order. */
export interface AllGatherOp {
  op: "allGather";
  group: GroupName;
  /** f32, with no gap between rows. */
  input: Tensor;
  output: Tensor;
}

/** Copies live token rows to or from another rank, which runs the opposite op. A send may wait for its receive. */
export interface PeerOp {
  op: "send" | "receive";
  group: GroupName;
  /** The other rank, counted within the group. */
  peer: number;
  /** No gap between rows. */
  tensor: Tensor;
}
