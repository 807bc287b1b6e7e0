import {
  type ExpertsCase,
  type ExpertsData,
  membersOf,
  type StackData,
} from "../../../src/bench/kernels/experts-case.js";
import { INPUT_PERIOD, WEIGHT_PERIOD } from "../../../src/bench/kernels/linear-case.js";
import type { HostTensor } from "../../../src/bench/kernels/random.js";
import { referenceRouting, sigmoid } from "../../support/reference-routing.js";
import type { Expected } from "./compare.js";
import { affine, linearReference, weightRow } from "./linear-reference.js";
import {
  BF16_LARGEST,
  BF16_TYPICAL,
  DEVIATIONS,
  F32_SLACK,
  largestMagnitude,
  quantized,
  rowOf,
  type Uncertain,
  valuesOf,
} from "./numbers.js";

/** The linear by one member's rows of a stack. Scales of every kind are stored in the order of their rows. */
function memberOf({ spec, data }: StackData, member: number, members: number): StackData {
  const n = spec.n / members;
  const cut = (tensor: HostTensor, start: number, length: number, whole: number) => {
    const unit = tensor.bytes.length / whole;
    return { ...tensor, rows: length, bytes: tensor.bytes.subarray(start * unit, (start + length) * unit) };
  };
  const period = (band: HostTensor) => cut(band, (member * n) % WEIGHT_PERIOD, WEIGHT_PERIOD, band.rows);
  const scales = data.scales && cut(data.scales, member, 1, members);
  const groupScales = data.groupScales && period(data.groupScales);
  return { spec: { ...spec, n }, data: { ...data, band: period(data.band), groupScales, scales } };
}

/** What the second product multiplies. */
function innerOf(spec: ExpertsCase, first: Expected): Uncertain {
  const values = Float64Array.from(first.values).subarray(0, spec.width);
  const rounding = spec.input ? F32_SLACK : BF16_TYPICAL;
  const doubts = values.map((value, i) => Math.hypot((first.tolerances?.[i] ?? 0) / DEVIATIONS, value * rounding));
  if (!spec.quantize) return { values, doubts };
  const scale = largestMagnitude(values) / 448;
  const codes = quantized(values, () => scale, 4 * BF16_LARGEST);
  return { values: codes.values, doubts: doubts.map((doubt, i) => Math.hypot(doubt, codes.doubts[i])) };
}

/** One member's outputs, for each distinct input. */
function memberOutputs(spec: ExpertsCase, data: ExpertsData, member: number) {
  const [gateUp, down] = [data.gateUp, data.down].map((stack) => memberOf(stack, member, membersOf(spec)));
  const firstOf = linearReference(gateUp.spec, gateUp.data);
  const weights = Array.from({ length: WEIGHT_PERIOD }, (_, row) => weightRow(down.spec, down.data, row));
  return Array.from({ length: Math.min(spec.rows, INPUT_PERIOD) }, (_, row) =>
    affine(down.spec, down.data, innerOf(spec, firstOf(row)), weights),
  );
}

/** The weight of each member that a row takes. */
function picksOf(spec: ExpertsCase, data: ExpertsData, row: number) {
  const { firstExpert = 0, routedCount = spec.experts } = spec;
  const picks = [...referenceRouting(spec, rowOf(data.logits, row), data.bias && valuesOf(data.bias))]
    .map(([expert, weight]) => [expert - firstExpert, weight])
    .filter(([member]) => member >= 0 && member < routedCount);
  if (spec.shared) picks.push([routedCount, data.sharedLogits ? sigmoid(rowOf(data.sharedLogits, row)[0]) : 1]);
  return picks;
}

export function expertsReference(spec: ExpertsCase, data: ExpertsData): Expected[] {
  const outputs: ReturnType<typeof memberOutputs>[] = [];
  const rounding = spec.input ? 8 * F32_SLACK : BF16_LARGEST;
  return Array.from({ length: spec.rows }, (_, row) => {
    const values = data.residual ? Float64Array.from(rowOf(data.residual, row)) : new Float64Array(spec.hidden);
    const variances = new Float64Array(spec.hidden);
    for (const [member, weight] of picksOf(spec, data, row)) {
      outputs[member] ??= memberOutputs(spec, data, member);
      const term = outputs[member][row % INPUT_PERIOD];
      const factor = weight * (spec.gain ?? 1);
      for (let column = 0; column < spec.hidden; column++) {
        values[column] += factor * term.values[column];
        variances[column] += (factor * (term.tolerances[column] + rounding * Math.abs(term.values[column]))) ** 2;
      }
    }
    return { values, tolerances: variances.map(Math.sqrt) };
  });
}
