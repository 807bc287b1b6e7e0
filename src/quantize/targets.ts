/** The formats that `octavo quantize` writes. */

import type { JsonObject } from "../checkpoint/json.js";
import type { StoredType } from "../checkpoint/stored-tensor.js";
import { FP4_GROUP_COLUMNS } from "../program/ops.js";
import { TILES, transpose } from "../quant/scales.js";
import { type LinearShape, scaleGrid, storedShape, type Tile } from "../quant/stored-linear.js";
import { VECTOR_SCALES } from "../quant/vector-fp8.js";
import { fp4GlobalScale, fp8Scale, type Rounded, roundToFp8, roundToNvfp4 } from "./rounding.js";

/** A tensor of a module, which bands fill from top to bottom. */
export interface BandedTensor {
  name: string;
  dtype: StoredType;
  shape: readonly number[];
}

/** In compressed-tensors' words. */
export interface Scheme {
  format: string;
  weights: JsonObject;
  /** Activations without and with calibration. */
  dynamicInput: JsonObject | null;
  staticInput?: JsonObject;
}

export interface Target {
  columnMultiple: number;
  /** Rounding needs the largest weight of the whole module, which modules that run as one matrix then share. */
  needsLargest: boolean;
  codes(shape: LinearShape): BandedTensor;
  scales(shape: LinearShape): BandedTensor | undefined;
  /** Tensors of one FP32 value, from the largest weight and, after calibration, the largest input. */
  constants(weight: number, input?: number): Record<string, number>;
  /** `shape` is the band's. A module that is stored transposed is one band. */
  round(values: Float32Array, shape: LinearShape, largest: number): Rounded;
  /** Absent for a format that compressed-tensors does not have. */
  scheme?: Scheme;
}

export const FP8_ARGUMENTS = { num_bits: 8, type: "float", symmetric: true, dynamic: false };

function fp8(tile: Tile, weights: JsonObject, dynamicInput: JsonObject): Target {
  const whole = tile === TILES.tensor;
  const takesStatic = tile.columns === Infinity;
  return {
    columnMultiple: 1,
    needsLargest: whole,
    codes: (shape) => ({ name: "weight", dtype: "F8_E4M3", shape: storedShape(shape) }),
    scales: (shape) =>
      whole ? undefined : { name: "weight_scale", dtype: "F32", shape: storedShape(scaleGrid(tile, shape)) },
    constants: (weight, input) => ({
      ...(whole && { weight_scale: fp8Scale(weight) }),
      ...(takesStatic && input !== undefined && { input_scale: fp8Scale(input) }),
    }),
    round(values, shape, largest): Rounded {
      const { codes, scales } = roundToFp8(values, shape.columns, tile, whole ? largest : undefined);
      if (!shape.transposed) return { codes, scales };
      return { codes: transpose(codes, shape.rows), scales: transpose(scales, scaleGrid(tile, shape).rows) };
    },
    scheme: {
      format: "float-quantized",
      weights: { ...FP8_ARGUMENTS, ...weights },
      dynamicInput: { ...FP8_ARGUMENTS, dynamic: true, ...dynamicInput },
      staticInput: takesStatic ? { ...FP8_ARGUMENTS, strategy: "tensor" } : undefined,
    },
  };
}

/** The list of scales goes row by row, whichever way round the codes are. */
const vector: Target = {
  ...fp8(TILES.vector, {}, {}),
  scales(shape): BandedTensor {
    return { name: VECTOR_SCALES, dtype: "F32", shape: [shape.rows * scaleGrid(TILES.vector, shape).columns] };
  },
  round(values, { rows, columns, transposed }): Rounded {
    const { codes, scales } = roundToFp8(values, columns, TILES.vector);
    return { codes: transposed ? transpose(codes, rows) : codes, scales };
  },
  scheme: undefined,
};

const NVFP4_ARGUMENTS = { ...FP8_ARGUMENTS, num_bits: 4, strategy: "tensor_group", group_size: FP4_GROUP_COLUMNS };

const nvfp4: Target = {
  columnMultiple: FP4_GROUP_COLUMNS,
  needsLargest: true,
  codes: ({ rows, columns }) => ({ name: "weight_packed", dtype: "U8", shape: [rows, columns / 2] }),
  scales: ({ rows, columns }) => ({
    name: "weight_scale",
    dtype: "F8_E4M3",
    shape: [rows, columns / FP4_GROUP_COLUMNS],
  }),
  constants: (weight, input) => ({
    weight_global_scale: fp4GlobalScale(weight),
    ...(input !== undefined && { input_global_scale: fp4GlobalScale(input) }),
  }),
  round: (values, _, largest) => roundToNvfp4(values, fp4GlobalScale(largest)),
  scheme: {
    format: "nvfp4-pack-quantized",
    weights: NVFP4_ARGUMENTS,
    dynamicInput: null,
    staticInput: { ...NVFP4_ARGUMENTS, dynamic: "local" },
  },
};

export const TARGETS = {
  "fp8-tensor": fp8(TILES.tensor, { strategy: "tensor" }, { strategy: "token" }),
  "fp8-channel": fp8(TILES.channel, { strategy: "channel" }, { strategy: "token" }),
  "fp8-block": fp8(
    TILES.block,
    { strategy: "block", block_structure: [TILES.block.rows, TILES.block.columns] },
    { strategy: "group", group_size: TILES.block.columns },
  ),
  "fp8-vector": vector,
  nvfp4,
} satisfies Record<string, Target>;

export type TargetName = keyof typeof TARGETS;
