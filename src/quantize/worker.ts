/** What the pool's threads do with one band of a module. */

import { type StoredType, widen } from "../checkpoint/stored-tensor.js";
import { transpose } from "../quant/scales.js";
import type { LinearShape } from "../quant/stored-linear.js";
import { largestMagnitude, pruneTwoOfFour, type Rounded } from "./rounding.js";
import { TARGETS, type TargetName } from "./targets.js";

export interface Band {
  dtype: StoredType;
  bytes: Uint8Array;
  shape: LinearShape;
}

export interface RoundingTask extends Band {
  target: TargetName;
  sparse: boolean;
  importance?: Float32Array;
  /** The largest weight that shares the module's scale. */
  largest: number;
}

export function measure({ dtype, bytes }: Band): number {
  return largestMagnitude(widen(dtype, bytes));
}

/** Undefined if a weight is not finite. */
export function round({ dtype, bytes, shape, target, sparse, importance, largest }: RoundingTask): Rounded | undefined {
  const stored = widen(dtype, bytes);
  if (!Number.isFinite(largestMagnitude(stored))) return undefined;
  const values = shape.transposed ? transpose(stored, shape.columns) : stored;
  if (sparse) pruneTwoOfFour(values, shape.columns, importance);
  return TARGETS[target].round(values, shape, largest);
}
