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

/** Fresh pages for each band would take longer than widening it. */
let scratch = new Float32Array();

function valuesOf({ dtype, bytes, shape }: Band): Float32Array {
  const count = shape.rows * shape.columns;
  if (scratch.length < count) scratch = new Float32Array(count);
  return widen(dtype, bytes, scratch.subarray(0, count));
}

export function measure(band: Band): number {
  return largestMagnitude(valuesOf(band));
}

/** Undefined if a weight is not finite. A target that needs `largest` has had that checked. */
export function round(task: RoundingTask): Rounded | undefined {
  const { shape, target, sparse, importance, largest } = task;
  const values = shape.transposed ? transpose(valuesOf(task), shape.columns) : valuesOf(task);
  if (sparse) pruneTwoOfFour(values, shape.columns, importance);
  const rounded = TARGETS[target].round(values, shape, largest);
  return rounded.scales instanceof Uint8Array || rounded.scales.every(Number.isFinite) ? rounded : undefined;
}
