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
export function quantizeTiles(
  { shape, values }: TestTensor,
  tile: number[],
  scaleType: StoredType | "F8_E8M0" = "F32",
) {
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
  const least = largest.map((value) => Math.max(value / 448, 1e-12));
  const exponents = least.map((value) => Math.ceil(Math.log2(value)) + 127);
  const scales = scaleType === "F8_E8M0" ? exponents.map((code) => 2 ** (code - 127)) : roundTo(scaleType, least);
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
  const scale: TestTensor = { dtype: scaleType, shape: grid, values: scaleType === "F8_E8M0" ? exponents : scales };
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

function perBlock(
  quantizationConfig: Record<string, unknown>,
  scaleName: string,
  type: StoredType | "F8_E8M0",
  tile = [128, 128],
): TestFormatSpec {
  return {
    plain: "BF16",
    quantizationConfig,
    encode(matrix) {
      const { weight, scale, exact } = quantizeTiles(matrix, tile, type);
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

function perChannel(quantizationConfig: Record<string, unknown>, type: StoredType): TestFormatSpec {
  return {
    plain: "BF16",
    quantizationConfig,
    encode(matrix, transposed) {
      const tile = transposed ? [matrix.shape[0], 1] : [1, matrix.shape[1]];
      const { weight, scale, exact } = quantizeTiles(matrix, tile, type);
      return { stored: { weight, weight_scale: scale }, exact };
    },
  };
}

const vector: TestFormatSpec = {
  plain: "BF16",
  quantizationConfig: undefined,
  encode(matrix) {
    const { weight, scale, exact } = quantizeTiles(matrix, [1, 128]);
    return { stored: { weight, weight_scale_inv: { ...scale, shape: [scale.values.length] } }, exact };
  },
};

/** `inner`, with the smaller two of every four weights removed first. */
function sparse(inner: TestFormatSpec, container: "dense" | "sparse-24-bitmask"): TestFormatSpec {
  const sparsity_config = { format: container, sparsity_structure: "2:4", targets: ["Linear"], ignore: ["lm_head"] };
  return {
    plain: "BF16",
    quantizationConfig: { quant_method: "compressed-tensors", ...inner.quantizationConfig, sparsity_config },
    encode(matrix) {
      const [rows, columns] = matrix.shape;
      const sizes = matrix.values.map(Math.abs);
      const kept = sizes.map((size, index) => {
        const first = index - (index % 4);
        const beats = (other: number) => Number(sizes[other] > size || (sizes[other] === size && other < index));
        return Number(beats(first) + beats(first + 1) + beats(first + 2) + beats(first + 3) < 2);
      });
      const encoded = inner.encode({ ...matrix, values: matrix.values.map((value, i) => value * kept[i]) }, false);
      if (container === "dense") return encoded;
      const { weight, ...scales } = encoded.stored;
      const bytes = new Float32Array(kept.length / 8);
      for (let index = 0; index < kept.length; index++) bytes[index >> 3] += kept[index] << (index % 8);
      const stored: EncodedMatrix["stored"] = {
        compressed: { ...weight, shape: [rows, columns / 2], values: weight.values.filter((_, i) => kept[i]) },
        bitmask: { dtype: "U8", shape: [rows, columns / 8], values: bytes },
        shape: { dtype: "I64", shape: [2, 1], values: Float32Array.of(rows, columns) },
      };
      return { stored: { ...stored, ...scales }, exact: encoded.exact };
    },
  };
}

const E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6];

function groupMaxima({ values }: TestTensor, group: number) {
  const maxima = new Float32Array(values.length / group);
  for (let i = 0; i < values.length; i++)
    maxima[(i / group) | 0] = Math.max(maxima[(i / group) | 0], Math.abs(values[i]));
  return maxima;
}

/** Each group's weights become multiples of its step. */
function packFp4({ shape, values }: TestTensor, steps: ArrayLike<number>) {
  const group = values.length / steps.length;
  const bytes = new Float32Array(values.length / 2);
  const exact = new Float64Array(values.length).map((_, index) => {
    const step = steps[Math.floor(index / group)];
    let code = 0;
    while (code < 7 && Math.abs(values[index]) > ((E2M1[code] + E2M1[code + 1]) / 2) * step) code++;
    bytes[index >> 1] += (values[index] < 0 ? code + 8 : code) << (4 * (index % 2));
    return Math.sign(values[index]) * E2M1[code] * step;
  });
  const codes: TestTensor = { dtype: "U8", shape: [shape[0], shape[1] / 2], values: bytes };
  return { codes, exact, grid: [shape[0], shape[1] / group] };
}

type Nvfp4Tensors = (codes: TestTensor, globalScale: number) => EncodedMatrix["stored"];

function nvfp4(quantizationConfig: Record<string, unknown>, tensors: Nvfp4Tensors): TestFormatSpec {
  return {
    plain: "BF16",
    quantizationConfig,
    encode(matrix) {
      const maxima = groupMaxima(matrix, 16);
      const globalScale = maxima.reduce((a, b) => Math.max(a, b)) / (6 * 448);
      const ideal = maxima.map((value) => value / 6 / globalScale);
      const values = roundTo("F8_E4M3", ideal);
      const steps = Float64Array.from(values, (value) => value * globalScale);
      const { codes, exact, grid } = packFp4(matrix, steps);
      return {
        stored: { ...tensors(codes, globalScale), weight_scale: { dtype: "F8_E4M3", shape: grid, values } },
        exact,
      };
    },
  };
}

function compressedFp4(format: string, strategy: string, group_size: number) {
  return { ...compressedTensors({ num_bits: 4, strategy, group_size }, null), format };
}

const mxfp4: TestFormatSpec = {
  plain: "BF16",
  quantizationConfig: compressedFp4("mxfp4-pack-quantized", "group", 32),
  encode(matrix) {
    const values = groupMaxima(matrix, 32).map((value) => Math.max(Math.floor(Math.log2(value)) - 2 + 127, 0));
    const steps = Float64Array.from(values, (code) => 2 ** (code - 127));
    const { codes, exact, grid } = packFp4(matrix, steps);
    return { stored: { weight_packed: codes, weight_scale: { dtype: "U8", shape: grid, values } }, exact };
  },
};

const channel = perChannel(compressedTensors({ strategy: "channel" }, { strategy: "token", dynamic: true }), "BF16");
const compressedStatic = perTensor(
  compressedTensors({ strategy: "tensor" }, { strategy: "tensor", dynamic: false }),
  "weight_scale",
  "input_scale",
);
const perGroup = (group_size: number) =>
  perBlock(compressedTensors({ strategy: "group", group_size }, null), "weight_scale", "BF16", [1, group_size]);
const block64 = perBlock(
  compressedTensors({ strategy: "block", block_structure: [64, 64] }, null),
  "weight_scale",
  "F32",
  [64, 64],
);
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
  compressedStatic,
  channel,
  block: perBlock(BLOCK, "weight_scale_inv", "F32"),
  block16: perBlock(BLOCK, "weight_scale_inv", "BF16"),
  compressedBlock: perBlock(
    compressedTensors({ strategy: "block", block_structure: [128, 128] }, null),
    "weight_scale",
    "F16",
  ),
  flatBlock: perBlock({ ...BLOCK, weight_block_size: [64, 256] }, "weight_scale_inv", "F32", [64, 256]),
  ue8m0: perBlock({ ...BLOCK, scale_fmt: "ue8m0" }, "weight_scale_inv", "F8_E8M0"),
  fbgemm: perChannel({ quant_method: "fbgemm_fp8", activation_scale_ub: 1200 }, "F32"),
  modelOpt: perTensor({ quant_method: "modelopt", quant_algo: "FP8" }, "weight_scale", "input_scale"),
  vector,
  group: perGroup(128),
  group16: perGroup(16),
  group32: perGroup(32),
  group96: perGroup(96),
  block64,
  sparseBlock: sparse(perGroup(128), "sparse-24-bitmask"),
  sparseBlock64: sparse(block64, "sparse-24-bitmask"),
  sparse: sparse(channel, "sparse-24-bitmask"),
  sparseStatic: sparse(compressedStatic, "sparse-24-bitmask"),
  sparseDense: sparse(channel, "dense"),
  sparseBf16: sparse(unquantized("BF16"), "sparse-24-bitmask"),
  nvfp4: nvfp4({ quant_method: "modelopt", quant_algo: "NVFP4", group_size: 16 }, (weight, globalScale) => ({
    weight,
    weight_scale_2: scalar(globalScale),
    input_scale: scalar(0.02),
  })),
  compressedNvfp4: nvfp4(compressedFp4("nvfp4-pack-quantized", "tensor_group", 16), (weight_packed, globalScale) => ({
    weight_packed,
    weight_global_scale: { ...scalar(1 / globalScale), shape: [1] },
    input_global_scale: { ...scalar(50), shape: [1] },
  })),
  mxfp4,
} satisfies Record<string, TestFormatSpec>;

export type TestFormat = keyof typeof TEST_FORMATS;
