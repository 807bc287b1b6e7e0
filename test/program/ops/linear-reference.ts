import {
  INPUT_PERIOD,
  type LinearCase,
  type LinearData,
  STATIC_INPUT_SCALE,
  WEIGHT_PERIOD,
} from "../../../src/bench/kernels/linear-case.js";
import type { Expected } from "./compare.js";
import {
  BF16_LARGEST,
  BF16_TYPICAL,
  DEVIATIONS,
  F32_SLACK,
  fp4RowOf,
  groupedRowOf,
  largestMagnitude,
  normalized,
  quantized,
  rounded,
  rowOf,
  type Uncertain,
  valuesOf,
  withinShare,
} from "./numbers.js";

const BLOCK = 128;

/** erf(x) = 2 / √π · exp(-x²) · Σ 2ⁿ x²ⁿ⁺¹ / (2n + 1)!!, whose terms never cancel. */
function erf(x: number) {
  if (Math.abs(x) > 6) return Math.sign(x);
  let sum = 0;
  for (let n = 0, term = x; Math.abs(term) > 1e-15 * Math.abs(sum); term *= (2 * x * x) / (2 * ++n + 1)) sum += term;
  return (2 / Math.sqrt(Math.PI)) * Math.exp(-x * x) * sum;
}

const ACTIVATIONS = {
  none: (x: number) => x,
  relu: (x: number) => Math.max(x, 0),
  silu: (x: number) => x / (1 + Math.exp(-x)),
  gelu: (x: number) => (x / 2) * (1 + erf(x / Math.SQRT2)),
  geluTanh: (x: number) => (x / 2) * (1 + Math.tanh(Math.sqrt(2 / Math.PI) * (x + 0.044715 * x ** 3))),
};
/** None of them is steeper than this. */
const STEEPEST = 1.13;

/** What the weights multiply. With 16-bit activations, a kernel may round a norm's result to bf16. */
function multiplicand(spec: LinearCase, data: LinearData, row: number): Uncertain {
  const values = normalized(rowOf(data.input, row), data.norm);
  const staticScale = Math.fround(STATIC_INPUT_SCALE);
  if (spec.input === "f8")
    return withinShare(
      values.map((value) => value * staticScale),
      0,
    );
  const rounds = spec.norm && spec.input !== "f32";
  if (!spec.quantize) return withinShare(values, rounds ? BF16_TYPICAL : 0);
  const span = spec.quantize === "vector" ? BLOCK : spec.k;
  const scales = Array.from({ length: Math.ceil(spec.k / span) }, (_, run) => {
    const largest = largestMagnitude(values.subarray(run * span, (run + 1) * span));
    return spec.quantize === "static" ? staticScale : Math.min(largest, spec.limit ?? Infinity) / 448;
  });
  return quantized(values, (i) => scales[Math.floor(i / span)], rounds ? BF16_LARGEST : F32_SLACK);
}

/**
 * How far accumulation may take a sum, as a share of its terms' size. Tensor cores cut off where FP32 would round,
 * so their error grows with k, and Hopper's FP8 accumulator keeps only 14 bits.
 */
function accumulationShare({ k, input, quantize }: LinearCase) {
  if (quantize) return 2 ** -9 + (k / 32) * 2 ** -14;
  return input === "f32" ? 2 ** -18 : 2 ** -17 + (k / 16) * 2 ** -23;
}

/** For each block of columns: the sum of the terms, of their squares, and of their doubts' squares. */
function blockSums({ values, doubts }: Uncertain, weights: Float32Array, span: number) {
  const sums = new Float64Array(3 * Math.ceil(weights.length / span));
  for (let first = 0, at = 0; first < weights.length; first += span, at += 3) {
    let sum = 0;
    let squares = 0;
    let variance = 0;
    for (let i = first; i < Math.min(first + span, weights.length); i++) {
      const term = values[i] * weights[i];
      const doubt = doubts[i] * weights[i];
      sum += term;
      squares += term * term;
      variance += doubt * doubt;
    }
    sums.set([sum, squares, variance], at);
  }
  return sums;
}

function scaleIndex({ weights }: LinearCase, n: number, block: number, blocks: number) {
  if (weights === "block") return (n >> 3) * blocks + block;
  return weights === "vector" ? 16 * ((n >> 4) * blocks + block) + (n % 16) : n;
}

/** Before its row's scale. */
export function weightRow(spec: LinearCase, { band, groupScales }: LinearData, row: number) {
  if (!groupScales) return rowOf(band, row);
  if (spec.weights === "grouped") return groupedRowOf(band, groupScales, row);
  const exact = fp4RowOf(band, groupScales, row);
  if (!spec.quantize) return exact;
  const eighths = exact.map((value) => value / 8);
  return rounded("f8", eighths).map((value) => value * 8);
}

/** norm(input) · weightᵀ · scales + bias, for one row. */
export function affine(spec: LinearCase, data: LinearData, input: Uncertain, weights: Float32Array[]) {
  const span = spec.weights === "block" || spec.weights === "vector" ? BLOCK : spec.k;
  const blocks = Math.ceil(spec.k / span);
  const partials = weights.map((row) => blockSums(input, row, span));
  const scales = data.scales && valuesOf(data.scales);
  const bias = data.bias && valuesOf(data.bias);
  const share = accumulationShare(spec);
  const [values, tolerances] = [new Float64Array(spec.n), new Float64Array(spec.n)];
  for (let n = 0; n < spec.n; n++) {
    const partial = partials[n % WEIGHT_PERIOD];
    let sum = 0;
    let squares = 0;
    let variance = 0;
    for (let block = 0; block < blocks; block++) {
      const scale = scales ? scales[scaleIndex(spec, n, block, blocks)] : 1;
      sum += partial[3 * block] * scale;
      squares += partial[3 * block + 1] * scale * scale;
      variance += partial[3 * block + 2] * scale * scale;
    }
    values[n] = sum + (bias ? bias[n] : 0);
    tolerances[n] =
      DEVIATIONS * Math.sqrt(variance) + share * (Math.sqrt(squares) + Math.abs(sum)) + F32_SLACK * Math.abs(values[n]);
  }
  return { values, tolerances };
}

function activated(spec: LinearCase, sums: ReturnType<typeof affine>) {
  const activate = ACTIVATIONS[spec.activation ?? "none"];
  const gain = Math.fround(spec.gain ?? 1);
  // A card's own tanh and exp are good to about 11 bits, which bf16 outputs hide.
  const functionShare = !spec.activation ? 0 : spec.input === "f32" ? F32_SLACK : 2 ** -11;
  const values = new Float64Array(spec.gated ? spec.n / 2 : spec.n);
  const tolerances = new Float64Array(values.length);
  for (let column = 0; column < values.length; column++) {
    const n = spec.gated ? 16 * (column >> 3) + (column % 8) : column;
    const gate = activate(sums.values[n]);
    const gateTolerance = STEEPEST * sums.tolerances[n] + functionShare * Math.abs(sums.values[n]);
    const up = spec.gated ? sums.values[n + 8] : 1;
    const upTolerance = spec.gated ? sums.tolerances[n + 8] : 0;
    values[column] = gain * gate * up;
    tolerances[column] = Math.abs(gain) * (gateTolerance * (Math.abs(up) + upTolerance) + Math.abs(gate) * upTolerance);
  }
  return { values, tolerances };
}

export function linearReference(spec: LinearCase, data: LinearData): (row: number) => Expected {
  const weights = Array.from({ length: Math.min(spec.n, WEIGHT_PERIOD) }, (_, row) => weightRow(spec, data, row));
  const distinct = Array.from({ length: Math.min(spec.rows, INPUT_PERIOD) }, (_, row) =>
    activated(spec, affine(spec, data, multiplicand(spec, data, row), weights)),
  );
  return (row) => {
    const expected = distinct[row % INPUT_PERIOD];
    if (!data.residual) return expected;
    const residual = rowOf(data.residual, row);
    const values = expected.values.slice();
    for (let column = 0; column < values.length; column++) values[column] += residual[column];
    return { values, tolerances: expected.tolerances };
  };
}
