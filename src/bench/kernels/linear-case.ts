import {
  type Activation,
  type DType,
  type Extent,
  type InputQuantization,
  type LinearOp,
  MATRIX_ROW_MULTIPLE,
  type Norm,
  ROW_GROUP,
  SCALE_COLUMNS,
} from "../../program/ops.js";
import { type HostTensor, hash, randomRows, randomTensor, type Spread } from "./random.js";
import { decodeStep } from "./step.js";
import { type HostNorm, randomNorm, type Testbed } from "./testbed.js";

export interface LinearCase {
  /** Live rows. */
  rows: number;
  deadRows?: number;
  extent?: Extent;
  /** The weight is n × k. */
  n: number;
  k: number;
  /** `row` and `block` are f8 with such scales. */
  weights: "bf16" | "f16" | "f32" | "row" | "block";
  /** By default bf16. f8 goes with static quantisation. */
  input?: "f32" | "f8";
  quantize?: InputQuantization["granularity"];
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
export const OUTPUT_SCALE = 0.0113;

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
  /** The first rows of the weight. */
  band: HostTensor;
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

/** Sums come out near 1 in size. */
export function linearData(spec: LinearCase): LinearData {
  const { rows, n, k, weights, input = "bf16" } = spec;
  const size = 2 ** -Math.round(Math.log2(k) / 2);
  const scaled = weights === "row" || weights === "block";
  const [scaleRows, scaleColumns] = weights === "row" ? [1, n] : [n / ROW_GROUP, Math.ceil(k / SCALE_COLUMNS)];
  const scale = size / F8_SPREAD.deviation;
  const bandRows = Math.min(n, WEIGHT_PERIOD * MATRIX_ROW_MULTIPLE);
  const weightSpread = scaled ? F8_SPREAD : { mean: 0, deviation: size };
  return {
    input: randomRows(input, rows, k, (row) => row % INPUT_PERIOD, input === "f8" ? [F8_SPREAD] : INPUT_SPREADS),
    norm: spec.norm && randomNorm(spec.norm, k, 1),
    band: randomRows(scaled ? "f8" : weights, bandRows, k, (row) => hash(3, row % WEIGHT_PERIOD), [weightSpread]),
    scales: scaled ? randomTensor("f32", scaleRows, scaleColumns, 4, { mean: scale, deviation: scale / 4 }) : undefined,
    bias: spec.bias ? randomTensor("f32", 1, n, 5) : undefined,
    residual: spec.residual ? randomTensor(outputTypeOf(spec), rows, outputColumnsOf(spec), 6) : undefined,
  };
}

export function placeLinearWeights(
  bed: Testbed,
  { n, weights }: LinearCase,
  { band, scales }: LinearData,
): Pick<LinearOp, "weight" | "scales"> {
  const granularity = weights === "block" ? "block" : "row";
  return { weight: bed.matrix(band, n), scales: scales && { granularity, values: bed.dense(scales) } };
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
        : quantize && { granularity: quantize },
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

/** With the `outputs` extent, the step has more tokens than live rows. */
export function linearStep({ rows, extent }: LinearCase): Int32Array {
  return extent === "outputs" ? decodeStep(rows + 2, rows) : decodeStep(rows);
}
