import type { Checkpoint } from "../checkpoint/checkpoint.js";
import type { StoredTensor } from "../checkpoint/stored-tensor.js";
import { UserError } from "../errors.js";
import { FP4_GROUP_COLUMNS } from "../program/ops.js";
import type { LinearShape, Scales, StoredLinear } from "./stored-linear.js";

/** What the low three bits of an E2M1 code stand for. The fourth is the sign. */
export const FP4_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6];
/** Of codes that are all equally likely. */
export const DUMMY_FP4_DEVIATION = 2.93;

const EVERY_BYTE = Array.from({ length: 256 }, (_, byte) => byte);

/** Two codes a byte, the even column's in the low half. They are never stored transposed. */
export function takeFp4Codes(checkpoint: Checkpoint, name: string, shape: LinearShape, group: number): StoredTensor {
  if (shape.columns % group !== 0) {
    throw new UserError(`Tensor ${name} stands for ${shape.columns} columns, but needs whole groups of ${group}`);
  }
  return checkpoint.take(name, ["U8"], [shape.rows, shape.columns / 2]);
}

export function suggestFp4Codes(checkpoint: Checkpoint, name: string, { rows, columns }: LinearShape): void {
  checkpoint.suggest(name, { dtype: "U8", shape: [rows, columns / 2], choices: EVERY_BYTE });
}

/** Weights are code · group scale · scale. Group scales are E4M3. */
export function fp4Linear(weight: StoredTensor, groupScales: StoredTensor, scales: Scales): StoredLinear {
  const companion = { tensor: groupScales, span: FP4_GROUP_COLUMNS };
  return { rows: weight.shape[0], columns: 2 * weight.shape[1], weight, compression: "fp4", companion, scales };
}
