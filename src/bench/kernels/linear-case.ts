import type { DeviceTraits } from "../../program/addon.js";
import { decodeStep } from "../../program/build-step.js";
import {
  type Activation,
  type DType,
  type Extent,
  F8_GROUP_COLUMNS,
  FP4_GROUP_COLUMNS,
  type InputQuantization,
  type LinearOp,
  MATRIX_ROW_MULTIPLE,
  type MatrixType,
  type Norm,
  ROW_GROUP,
  SCALE_COLUMNS,
  type WeightScales,
} from "../../program/ops.js";
import { type HostTensor, hash, randomRows, randomTensor, type Spread } from "./random.js";
import { type HostNorm, randomNorm, type Testbed } from "./testbed.js";

export interface LinearCase {
  /** Live rows. */
  rows: number;
  deadRows?: number;
  extent?: Extent;
  /** The weight is n × k. */
  n: number;
  k: number;
  /** `row`, `block` and `vector` are f8 with such scales. The last three have row scales. */
  weights: "bf16" | "f16" | "f32" | "row" | "block" | "vector" | "sparse" | "fp4" | "grouped";
  /** By default bf16. f8 goes with static quantisation. */
  input?: "f32" | "f8";
  quantize?: InputQuantization["granularity"];
  /** Of token scales. */
  limit?: number;
  norm?: Norm["kind"];
  bias?: boolean;
  activation?: Activation;
  gated?: boolean;
  gain?: number;
  residual?: boolean;
  /** By default, the activations' type. */
  output?: "f32" | "f8";
  /** Input, residual and output are views with gaps between their rows. */
  strided?: boolean;
}

/**
 * Input rows and weight rows repeat with these periods, so a reference can afford to check every output of a large
 * product. They are primes, which no tile's size is a multiple of. Scales, biases and residuals do not repeat.
 */
export const INPUT_PERIOD = 13;
export const WEIGHT_PERIOD = 23;

/** Each is small enough for the largest values to saturate. */
export const STATIC_INPUT_SCALE = 0.0171;
const OUTPUT_SCALE = 0.0113;

/** Rows differ in size and mean, so that using another row's norm or scale shows. */
const INPUT_SPREADS: readonly Spread[] = [
  { mean: 0, deviation: 1 },
  { mean: 0.2, deviation: 0.4 },
  { mean: -0.5, deviation: 3 },
];
const F8_SPREAD: Spread = { mean: 0, deviation: 64 };

export interface LinearData {
  input: HostTensor;
  norm?: HostNorm;
  /** The first rows of the weight: dense if they are 2:4, and two codes a byte if they are FP4. */
  band: HostTensor;
  /** The band's, for FP4 and grouped f8. */
  groupScales?: HostTensor;
  scales?: HostTensor;
  bias?: HostTensor;
  residual?: HostTensor;
}

function outputTypeOf({ input, output }: LinearCase): DType {
  return output ?? (input === "f32" ? "f32" : "bf16");
}

function outputColumnsOf({ n, gated }: LinearCase): number {
  return gated ? n / 2 : n;
}

const MATRIX_TYPES: Partial<Record<LinearCase["weights"], MatrixType>> = {
  sparse: "sparseF8",
  fp4: "fp4",
  grouped: "groupedF8",
};

function granularityOf({ weights }: LinearCase): WeightScales["granularity"] {
  return weights === "block" || weights === "vector" ? weights : "row";
}

function scaleShapeOf(spec: LinearCase): [rows: number, columns: number] {
  const runs = Math.ceil(spec.k / SCALE_COLUMNS);
  const granularity = granularityOf(spec);
  if (granularity === "row") return [1, spec.n];
  return granularity === "block"
    ? [spec.n / ROW_GROUP, runs]
    : [spec.n / MATRIX_ROW_MULTIPLE, runs * MATRIX_ROW_MULTIPLE];
}

/** Rows repeat with WEIGHT_PERIOD. */
function periodicBytes(rows: number, columns: number, byteAt: (row: number, column: number) => number): HostTensor {
  const period = new Uint8Array(WEIGHT_PERIOD * columns).map((_, at) => byteAt(Math.floor(at / columns), at % columns));
  return { dtype: "u8", rows, columns, bytes: Buffer.alloc(rows * columns, period) };
}

/** Every mask of four bits with at most two set, and most often with two. */
const KEPT_COLUMNS = [3, 5, 6, 9, 10, 12, 3, 5, 6, 9, 10, 12, 0, 1, 2, 4, 8];
/** The f8 codes from 4 to 60. */
const [LEAST_GROUP_SCALE, GROUP_SCALE_CODES] = [0x48, 32];

function quantizedBand(spec: LinearCase, rows: number): Pick<LinearData, "band" | "groupScales"> {
  const { k, weights } = spec;
  if (weights === "fp4") {
    const groupScaleAt = (row: number, group: number): number =>
      LEAST_GROUP_SCALE + (hash(group, row) % GROUP_SCALE_CODES);
    return {
      band: periodicBytes(rows, k / 2, hash),
      groupScales: periodicBytes(rows, Math.ceil(k / FP4_GROUP_COLUMNS), groupScaleAt),
    };
  }
  const band = randomRows("f8", rows, k, weightSeed, [F8_SPREAD]);
  if (weights === "grouped") {
    const groups = Math.ceil(k / F8_GROUP_COLUMNS);
    const seedOf = (row: number): number => weightSeed(row) + 1;
    return { band, groupScales: randomRows("f32", rows, groups, seedOf, [{ mean: 1, deviation: 0.3 }]) };
  }
  if (weights !== "sparse") return { band };
  const prunedAt = (row: number, column: number): number =>
    band.bytes[row * k + column] * ((KEPT_COLUMNS[hash(row, column >> 2) % KEPT_COLUMNS.length] >> (column % 4)) & 1);
  return { band: { ...periodicBytes(rows, k, prunedAt), dtype: "f8" } };
}

function weightSeed(row: number): number {
  return hash(3, row % WEIGHT_PERIOD);
}

/** Sums come out near 1 in size. */
export function linearData(spec: LinearCase): LinearData {
  const { rows, n, k, weights, input = "bf16" } = spec;
  const size = 2 ** -Math.round(Math.log2(k) / 2);
  const scale = size / F8_SPREAD.deviation;
  const bandRows = Math.min(n, WEIGHT_PERIOD * MATRIX_ROW_MULTIPLE);
  const plain = weights === "bf16" || weights === "f16" || weights === "f32";
  return {
    input: randomRows(input, rows, k, (row) => row % INPUT_PERIOD, input === "f8" ? [F8_SPREAD] : INPUT_SPREADS),
    norm: spec.norm && randomNorm(spec.norm, k, 1),
    ...(plain
      ? { band: randomRows(weights, bandRows, k, weightSeed, [{ mean: 0, deviation: size }]) }
      : quantizedBand(spec, bandRows)),
    scales: plain ? undefined : randomTensor("f32", ...scaleShapeOf(spec), 4, { mean: scale, deviation: scale / 4 }),
    bias: spec.bias ? randomTensor("f32", 1, n, 5) : undefined,
    residual: spec.residual ? randomTensor(outputTypeOf(spec), rows, outputColumnsOf(spec), 6) : undefined,
  };
}

export function placeLinearWeights(
  bed: Testbed,
  spec: LinearCase,
  { band, groupScales, scales }: LinearData,
): Pick<LinearOp, "weight" | "scales"> {
  return {
    weight: bed.matrix(band, spec.n, MATRIX_TYPES[spec.weights], groupScales),
    scales: scales && { granularity: granularityOf(spec), values: bed.dense(scales) },
  };
}

export function placeLinear(bed: Testbed, spec: LinearCase, data: LinearData): LinearOp {
  const { quantize, strided } = spec;
  const rows = spec.rows + (spec.deadRows ?? 0);
  return {
    op: "linear",
    extent: spec.extent ?? "tokens",
    input: bed.tensor(data.input, rows, strided ? 8 : 0),
    norm: data.norm && bed.norm(data.norm),
    quantize:
      quantize === "static"
        ? { granularity: quantize, scale: STATIC_INPUT_SCALE }
        : quantize && { granularity: quantize, limit: spec.limit },
    ...placeLinearWeights(bed, spec, data),
    bias: data.bias && bed.dense(data.bias),
    activation: spec.activation,
    gated: spec.gated ?? false,
    gain: spec.gain ?? 1,
    residual: data.residual && bed.tensor(data.residual, rows, strided ? 40 : 0),
    output: bed.poisoned(outputTypeOf(spec), rows, outputColumnsOf(spec), strided ? 24 : 0),
    outputScale: spec.output === "f8" ? OUTPUT_SCALE : undefined,
  };
}

/** How many times their 16-bit rate tensor cores can reach on it. A device with no graphs has none. */
export function tensorCoreGain({ quantize, weights }: LinearCase, { graphs }: DeviceTraits): number {
  return (quantize ? 2 : 1) * (graphs && weights === "sparse" ? 2 : 1);
}

/** With the `outputs` extent, the step has more tokens than live rows. */
export function linearStep({ rows, extent }: LinearCase): Int32Array {
  return extent === "outputs" ? decodeStep(rows + 2, rows) : decodeStep(rows);
}
