/** The on-disk weight formats, as the tools that make them write them. */

import { roundTo, type StoredType, scalar, type TestTensor } from "./stored-tensors.js";

/** The tensors of one module by their last name, and the matrix that they stand for. */
export interface EncodedMatrix {
  stored: Record<string, TestTensor>;
  exact: Float64Array;
}

interface TestFormatSpec {
  /** The type of everything but the quantised linears. */
  plain: StoredType;
  quantizationConfig?: Record<string, unknown>;
  encode(matrix: TestTensor, transposed: boolean): EncodedMatrix;
}

/** One scale for each tile of the matrix as it is stored. */
export function quantizeTiles({ shape, values }: TestTensor, tile: number[], scaleType: StoredType = "F32") {
  const [rows, columns] = shape;
  const grid = shape.map((size, axis) => Math.ceil(size / tile[axis]));
  const eachValue = (visit: (index: number, cell: number) => void) => {
    for (let row = 0; row < rows; row++) {
      const first = Math.floor(row / tile[0]) * grid[1];
      for (let column = 0; column < columns; column++) visit(row * columns + column, first + ((column / tile[1]) | 0));
    }
  };
  const largest = new Float32Array(grid[0] * grid[1]);
  eachValue((index, cell) => {
    largest[cell] = Math.max(largest[cell], Math.abs(values[index]));
  });
  const scales = roundTo(
    scaleType,
    largest.map((value) => Math.max(value / 448, 1e-12)),
  );
  const scaled = new Float32Array(values.length);
  eachValue((index, cell) => {
    scaled[index] = values[index] / scales[cell];
  });
  const codes = roundTo("F8_E4M3", scaled);
  const exact = new Float64Array(values.length);
  eachValue((index, cell) => {
    exact[index] = codes[index] * scales[cell];
  });
  const weight: TestTensor = { dtype: "F8_E4M3", shape, values: codes };
  const scale: TestTensor = { dtype: scaleType, shape: grid, values: scales };
  return { weight, scale, exact };
}

function unquantized(plain: StoredType): TestFormatSpec {
  return { plain, encode: (weight) => ({ stored: { weight }, exact: new Float64Array(weight.values) }) };
}

function perTensor(quantizationConfig: Record<string, unknown>, scaleName: string, inputName?: string): TestFormatSpec {
  return {
    plain: "BF16",
    quantizationConfig,
    encode(matrix) {
      const { weight, scale, exact } = quantizeTiles(matrix, matrix.shape);
      const input = inputName ? { [inputName]: scalar(64 / 448) } : {};
      return { stored: { weight, [scaleName]: { ...scale, shape: [] }, ...input }, exact };
    },
  };
}

function perBlock(quantizationConfig: Record<string, unknown>, scaleName: string, type: StoredType): TestFormatSpec {
  return {
    plain: "BF16",
    quantizationConfig,
    encode(matrix) {
      const { weight, scale, exact } = quantizeTiles(matrix, [128, 128], type);
      return { stored: { weight, [scaleName]: scale }, exact };
    },
  };
}

export function compressedTensors(weights: object, input: object | null) {
  const fp8 = { type: "float", num_bits: 8, symmetric: true };
  const group = {
    targets: ["Linear"],
    weights: { ...fp8, ...weights },
    input_activations: input && { ...fp8, ...input },
  };
  return { quant_method: "compressed-tensors", format: "float-quantized", config_groups: { group_0: group } };
}

const DYNAMIC = { quant_method: "fp8", activation_scheme: "dynamic" };
const STATIC = { quant_method: "fp8", activation_scheme: "static" };
const BLOCK = { ...DYNAMIC, fmt: "e4m3", weight_block_size: [128, 128] };

export const TEST_FORMATS = {
  f32: unquantized("F32"),
  f16: unquantized("F16"),
  bf16: unquantized("BF16"),
  tensor: perTensor(DYNAMIC, "weight_scale"),
  static: perTensor(STATIC, "weight_scale", "input_scale"),
  staticTransformers: perTensor({ ...STATIC, weight_block_size: null }, "weight_scale_inv", "activation_scale"),
  compressedStatic: perTensor(
    compressedTensors({ strategy: "tensor" }, { strategy: "tensor", dynamic: false }),
    "weight_scale",
    "input_scale",
  ),
  channel: {
    plain: "BF16",
    quantizationConfig: compressedTensors({ strategy: "channel" }, { strategy: "token", dynamic: true }),
    encode(matrix, transposed) {
      const tile = transposed ? [matrix.shape[0], 1] : [1, matrix.shape[1]];
      const { weight, scale, exact } = quantizeTiles(matrix, tile, "BF16");
      return { stored: { weight, weight_scale: scale }, exact };
    },
  },
  block: perBlock(BLOCK, "weight_scale_inv", "F32"),
  block16: perBlock(BLOCK, "weight_scale_inv", "BF16"),
  compressedBlock: perBlock(
    compressedTensors({ strategy: "block", block_structure: [128, 128] }, null),
    "weight_scale",
    "F16",
  ),
} satisfies Record<string, TestFormatSpec>;

export type TestFormat = keyof typeof TEST_FORMATS;
