import type { LinearOp, Op } from "./ops.js";
import { matrixBytes, tensorBytes } from "./tensors.js";

/** The weights that a program reads. */
export interface WeightTraffic {
  /** By every step. */
  fixedBytes: number;
  /** Of the routed experts, of which each token chooses `chosenShare`. */
  routedBytes: number;
  chosenShare: number;
}

export function storedBytes({ weight, scales }: Pick<LinearOp, "weight" | "scales">): number {
  return matrixBytes(weight) + (scales ? tensorBytes(scales.values) : 0);
}

export function weightTrafficOf(ops: readonly Op[]): WeightTraffic {
  const traffic = { fixedBytes: 0, routedBytes: 0, chosenShare: 0 };
  for (const op of ops) {
    if (op.op === "linear") traffic.fixedBytes += storedBytes(op);
    if (op.op === "latentAttention") traffic.fixedBytes += matrixBytes(op.expansion);
    if (op.op !== "experts") continue;
    const expertBytes = (storedBytes(op.gateUp) + storedBytes(op.down)) / (op.routedCount + Number(op.shared));
    if (op.shared) traffic.fixedBytes += expertBytes;
    traffic.routedBytes += op.routedCount * expertBytes;
    traffic.chosenShare = op.routing.chosen / op.routing.experts;
  }
  return traffic;
}

/** Routing never leaves the device, so this counts the experts that even, independent choices would hit. */
export function weightBytesRead({ fixedBytes, routedBytes, chosenShare }: WeightTraffic, tokens: number): number {
  return Math.round(fixedBytes + routedBytes * (1 - (1 - chosenShare) ** tokens));
}
