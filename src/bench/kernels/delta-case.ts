import { DELTA_TAPS, type DeltaOp, type DeltaSlots, deltaSlotColumns } from "../../program/ops/delta.js";
import type { Tensor } from "../../program/ops.js";
import { sliceColumns } from "../../program/tensors.js";
import { type HostTensor, hash, hostTensor, randomRows, randomTensor } from "./random.js";
import { type HostNorm, randomNorm, type Testbed } from "./testbed.js";

export interface DeltaCase {
  keyHeads: number;
  heads: number;
  headSize: number;
  /** A decay for each key channel, and a sigmoid on the output's gate. */
  kda?: boolean;
  activations?: "bf16" | "f32";
  deadRows?: number;
}

/** Rows of an endless stream of inputs. */
export interface DeltaRun {
  stream: number;
  position: number;
  rows: number;
  state: number;
  savedStates: number[];
}

export interface DeltaWeights {
  convolution: HostTensor;
  decayLog: HostTensor;
  decayBias: HostTensor;
  norm: HostNorm;
}

type Inputs<T> = Record<"queries" | "keys" | "values" | "gate" | "decay" | "beta", T>;

/** Heads take these in turn: from forgetting everything at each row to nearly nothing in thousands. */
const DECAY_RATES = [60, 1e-5, 0.03, 1];

/** One activation holds all the inputs, in this order. */
function deltaInputWidths({ keyHeads, heads, headSize, kda }: DeltaCase): Inputs<number> {
  const [keys, values] = [keyHeads * headSize, heads * headSize];
  return { queries: keys, keys, values, gate: values, decay: kda ? values : heads, beta: heads };
}

export function splitDeltaInputs<T>(spec: DeltaCase, cut: (start: number, columns: number) => T): Inputs<T> {
  let end = 0;
  const parts = Object.entries(deltaInputWidths(spec)).map(([name, columns]) => {
    end += columns;
    return [name, cut(end - columns, columns)];
  });
  return Object.fromEntries(parts);
}

export function deltaWeights(spec: DeltaCase): DeltaWeights {
  const { queries, keys, values, decay } = deltaInputWidths(spec);
  const logs = Float32Array.from({ length: spec.heads }, (_, head) => Math.log(DECAY_RATES[head % DECAY_RATES.length]));
  return {
    convolution: randomTensor("f32", DELTA_TAPS, queries + keys + values, 1, { mean: 0, deviation: 0.5 }),
    decayLog: hostTensor("f32", 1, logs),
    decayBias: randomTensor("f32", 1, decay, 2, { mean: 0, deviation: spec.kda ? 3 : 0.5 }),
    norm: { ...randomNorm("rms", spec.headSize, 3), epsilon: 1e-5 },
  };
}

export function deltaInputs(spec: DeltaCase, runs: readonly Omit<DeltaRun, "state" | "savedStates">[]): HostTensor {
  const seeds = runs.flatMap(({ stream, position, rows }) =>
    Array.from({ length: rows }, (_, row) => hash(stream, position + row)),
  );
  const columns = Object.values(deltaInputWidths(spec)).reduce((sum, width) => sum + width);
  return randomRows(spec.activations ?? "bf16", seeds.length, columns, (row) => seeds[row]);
}

export function reserveDeltaSlots(bed: Testbed, spec: DeltaCase, slots: number): DeltaSlots {
  const { states, recentInputs, deferred } = deltaSlotColumns(spec.heads, spec.headSize);
  return {
    states: bed.reserve("f32", slots, states),
    recentInputs: bed.reserve(spec.activations ?? "bf16", slots, recentInputs),
    deferred: bed.reserve("f32", slots, deferred),
  };
}

export function placeDelta(bed: Testbed, spec: DeltaCase, slots: DeltaSlots, runs: readonly DeltaRun[]): DeltaOp {
  const { keyHeads, heads, headSize, kda, deadRows = 0 } = spec;
  const weights = deltaWeights(spec);
  const host = deltaInputs(spec, runs);
  const inputs = bed.tensor(host, host.rows + deadRows);
  return {
    op: "delta",
    keyHeads,
    heads,
    headSize,
    ...splitDeltaInputs(spec, (start, columns): Tensor => sliceColumns(inputs, start, columns)),
    convolution: bed.dense(weights.convolution),
    decayLog: bed.dense(weights.decayLog),
    decayBias: bed.dense(weights.decayBias),
    norm: bed.norm(weights.norm),
    gateActivation: kda ? "sigmoid" : "silu",
    ...slots,
    output: bed.poisoned(host.dtype, inputs.rows, heads * headSize, deadRows),
  };
}
