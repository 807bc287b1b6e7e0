import type { Norm, Tensor } from "./operands.js";

export const DELTA_HEAD_SIZES: readonly number[] = [16, 32, 64, 128];
export const DELTA_TAPS = 4;
export const DELTA_DEFERRED_ROWS = 3;
const DEFERRED_HEADER = 8;

/**
 * The gated delta rule, from its projections' raw outputs to the gated heads. For each head and row:
 *
 *     q, k, v = silu(causal convolution); q and k are divided by √(Σx² + 1e-6), and q by √headSize too
 *     S ← diag(exp(−exp(decayLog) · softplus(decay + decayBias))) · S
 *     S ← S + k · (sigmoid(beta) · (v − Sᵀk))ᵀ
 *     output = norm(Sᵀq) · gateActivation(gate)
 *
 * A sequence starts from the slot that the step names, and fills the step's slots after each of its last rows.
 * The inputs and the output have the same rows, and the activations' type.
 */
export interface DeltaOp {
  op: "delta";
  keyHeads: number;
  /** A multiple of `keyHeads`. Consecutive heads share a query and a key. */
  heads: number;
  /** Of keys and values alike: one of DELTA_HEAD_SIZES. */
  headSize: number;
  /** Both [rows, keyHeads · headSize]. */
  queries: Tensor;
  keys: Tensor;
  /** Both [rows, heads · headSize]. */
  values: Tensor;
  gate: Tensor;
  /** [rows, heads]. Its rows need no alignment. */
  beta: Tensor;
  /** Like `beta`, or like `values` to give each key channel its own decay. */
  decay: Tensor;
  /** f32 [DELTA_TAPS, channels of queries, keys and values]. The last tap is the current row's. */
  convolution: Tensor;
  /** f32 [1, heads]. */
  decayLog: Tensor;
  /** f32 [1, decay.columns]. */
  decayBias: Tensor;
  /** An RMS norm over one head. */
  norm: Norm;
  gateActivation: "silu" | "sigmoid";
  /** f32, a row for each slot: each head's S, as [key channel, value channel]. */
  states: Tensor;
  /** In the activations' type, a row for each slot: what the convolution still needs. The order in a row is private. */
  recentInputs: Tensor;
  /**
   * f32, a row for each slot, in a private order. Where a sequence has one row and fills the slot that it starts from, a
   * back end may keep that row's update here, up to DELTA_DEFERRED_ROWS of them, and leave `states` behind.
   */
  deferred: Tensor;
  /** [rows, heads · headSize]. */
  output: Tensor;
}

export type DeltaSlots<T = Tensor> = Record<"states" | "recentInputs" | "deferred", T>;

/** Each head keeps its own recent queries and keys, so that no head waits for another before it overwrites a slot. */
export function deltaSlotColumns(heads: number, headSize: number): DeltaSlots<number> {
  return {
    states: heads * headSize * headSize,
    recentInputs: heads * (DELTA_TAPS - 1) * 3 * headSize,
    deferred: heads * (DELTA_DEFERRED_ROWS * 3 * headSize + DEFERRED_HEADER),
  };
}
