import { EXPERT_ROW_MULTIPLE, type ExpertStack, type ExpertsOp, type Routing } from "../../program/ops.js";
import { roundUp } from "../../program/tensors.js";
import { type LinearCase, type LinearData, linearData, placeLinearWeights } from "./linear-case.js";
import { type HostTensor, hash, hostTensor, randomTensor } from "./random.js";
import type { HostNorm, Testbed } from "./testbed.js";

export interface ExpertsCase
  extends Omit<Routing, "bias">,
    Pick<LinearCase, "rows" | "deadRows" | "weights" | "gain" | "residual" | "strided"> {
  hidden: number;
  /** Of one expert. */
  width: number;
  bias?: boolean;
  /** By default, the op holds every expert. */
  firstExpert?: number;
  routedCount?: number;
  shared?: "plain" | "gated";
  /** By default bf16. */
  input?: "f32";
  quantize?: boolean;
  /** The first experts are this much more likely, in logits. */
  favoured?: number;
}

/** A stack, as the linear that would multiply by all of it. */
export interface StackData {
  spec: LinearCase;
  data: LinearData;
}

export interface ExpertsData {
  /** Its data has the op's input and norm. */
  gateUp: StackData;
  down: StackData;
  logits: HostTensor;
  sharedLogits?: HostTensor;
  bias?: HostTensor;
  residual?: HostTensor;
}

const FAVOURED_EXPERTS = 2;

export function membersOf({ experts, routedCount = experts, shared }: ExpertsCase): number {
  return routedCount + (shared ? 1 : 0);
}

/** Even from -3 to 3, and independent. */
export function logitOf({ favoured = 0 }: ExpertsCase, row: number, expert: number): number {
  return 6 * (hash(hash(row), expert) / 2 ** 32) - 3 + (expert < FAVOURED_EXPERTS ? favoured : 0);
}

export function expertsData(spec: ExpertsCase): ExpertsData {
  const { rows, experts, hidden, width, weights, input } = spec;
  const stack = (n: number, k: number, rest: Partial<LinearCase>): StackData => {
    const quantize = spec.quantize ? "token" : undefined;
    const stackRows = membersOf(spec) * roundUp(n, EXPERT_ROW_MULTIPLE);
    const linear: LinearCase = { rows: 1, n: stackRows, k, weights, input, quantize, ...rest };
    return { spec: linear, data: linearData(linear) };
  };
  const logits = new Float32Array(rows * experts).map((_, i) => logitOf(spec, Math.floor(i / experts), i % experts));
  return {
    gateUp: stack(2 * width, hidden, { rows, norm: "rms", gated: true, activation: "silu" }),
    down: stack(hidden, width, {}),
    logits: hostTensor("f32", rows, logits),
    sharedLogits: spec.shared === "gated" ? randomTensor("f32", rows, 1, 7) : undefined,
    bias: spec.bias ? randomTensor("f32", 1, experts, 8, { mean: -0.1, deviation: 0.2 }) : undefined,
    residual: spec.residual ? randomTensor(input ?? "bf16", rows, hidden, 9) : undefined,
  };
}

export function placeStacks(bed: Testbed, { gateUp, down }: ExpertsData): Pick<ExpertsOp, "gateUp" | "down"> {
  const place = ({ spec, data }: StackData): ExpertStack => placeLinearWeights(bed, spec, data);
  return { gateUp: place(gateUp), down: place(down) };
}

export function placeExperts(bed: Testbed, spec: ExpertsCase, data: ExpertsData): ExpertsOp {
  const { experts, chosen, scores, groups, normalize, scale } = spec;
  const { input, norm } = data.gateUp.data;
  const rows = spec.rows + (spec.deadRows ?? 0);
  const gap = spec.strided ? 24 : 0;
  return {
    op: "experts",
    input: bed.tensor(input, rows, gap),
    norm: bed.norm(norm as HostNorm),
    logits: bed.tensor(data.logits, rows, gap),
    routing: { experts, chosen, scores, groups, normalize, scale, bias: data.bias && bed.dense(data.bias) },
    firstExpert: spec.firstExpert ?? 0,
    routedCount: spec.routedCount ?? experts,
    shared: spec.shared !== undefined,
    sharedLogit: data.sharedLogits && bed.tensor(data.sharedLogits, rows),
    ...placeStacks(bed, data),
    quantize: spec.quantize ?? false,
    gain: spec.gain ?? 1,
    residual: data.residual && bed.tensor(data.residual, rows, 2 * gap),
    output: bed.poisoned(input.dtype, rows, spec.hidden, gap),
  };
}
