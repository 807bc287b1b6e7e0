import type { LinearOp } from "./linear.js";
import type { Norm, Tensor } from "./operands.js";

export const MOST_EXPERTS = 512;
export const MOST_CHOSEN_EXPERTS = 16;
export const MOST_EXPERT_GROUPS = 32;
/** Each expert takes a multiple of this many rows of a stack. */
export const EXPERT_ROW_MULTIPLE = 128;

/** Experts form `count` runs of equal length, and a token chooses only within the `kept` runs that rank highest. */
export interface ExpertGroups {
  count: number;
  kept: number;
  /** A group's rank comes from its largest key, or from the sum of its two largest. */
  rankBy: "best" | "bestTwo";
}

/**
 * An expert's key is its score plus its bias. A token takes the `chosen` largest keys, and equal keys go to the lower
 * index. A chosen expert's weight is scale · score, over the sum of the chosen scores with `normalize`. All in FP32.
 */
export interface Routing {
  experts: number;
  chosen: number;
  scores: "softmax" | "sigmoid";
  /** f32 [1, experts]. */
  bias?: Tensor;
  groups?: ExpertGroups;
  normalize: boolean;
  scale: number;
}

/** One projection of all the experts that an op holds: the routed ones in order, then the shared one. */
export type ExpertStack = Pick<LinearOp, "weight" | "scales">;

/**
 * output = residual + gain · Σ weight · down(silu(gate(x)) · up(x)), with x = norm(input), over the token's experts
 * that the op holds. The sum is in FP32 and in a fixed order; each of its terms may be rounded to the input's type.
 */
export interface ExpertsOp {
  op: "experts";
  input: Tensor;
  /** An RMS norm. */
  norm: Norm;
  /** f32 [rows, routing.experts]. */
  logits: Tensor;
  routing: Routing;
  /** The op holds `routedCount` routed experts from `firstExpert` on, and may hold none. */
  firstExpert: number;
  routedCount: number;
  /** The op also holds an expert that every token takes. Its weight is 1, or the sigmoid of `sharedLogit`. */
  shared: boolean;
  /** f32 [rows, 1]. */
  sharedLogit?: Tensor;
  /** Gate and up rows alternate as in a gated linear. An expert has twice `down`'s columns, rounded up. */
  gateUp: ExpertStack;
  /** An expert has the input's columns as rows, rounded up. */
  down: ExpertStack;
  /** Multiply quantised weights in FP8, with a scale for each row of their input. Only with `fp8Activations`. */
  quantize: boolean;
  gain: number;
  /** Has the output's type and shape. */
  residual?: Tensor;
  /** Has the input's type and shape, and overlaps no other operand. */
  output: Tensor;
}
