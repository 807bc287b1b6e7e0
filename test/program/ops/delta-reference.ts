import { type DeltaCase, deltaInputs, deltaWeights, splitDeltaInputs } from "../../../src/bench/kernels/delta-case.js";
import { rowOf, valuesOf } from "./numbers.js";

const sigmoid = (x: number) => 1 / (1 + Math.exp(-x));

/** Results, each with the size of the terms that it sums: rounding errs by a share of that. */
export interface Sized {
  values: Float64Array;
  sizes: Float64Array;
}

function sized(length: number): Sized {
  return { values: new Float64Array(length), sizes: new Float64Array(length) };
}

function rootMeanSquare(values: Float64Array) {
  return Math.sqrt(values.reduce((sum, value) => sum + value * value, 0) / values.length);
}

/** One row of the rule. Returns the output, and the root mean square of each column of the new state. */
function advance(state: Float64Array, [query, key, value]: Float64Array[], decays: Float64Array, beta: number) {
  const size = key.length;
  const [change, output, squares] = [value.slice(), new Float64Array(size), new Float64Array(size)];
  for (let i = 0; i < size; i++) {
    for (let j = 0; j < size; j++) change[j] -= key[i] * decays[i] * state[i * size + j];
  }
  for (let i = 0; i < size; i++) {
    for (let j = 0; j < size; j++) {
      const next = decays[i] * state[i * size + j] + key[i] * beta * change[j];
      state[i * size + j] = next;
      output[j] += query[i] * next;
      squares[j] += next * next;
    }
  }
  return { output, columns: squares.map((sum) => Math.sqrt(sum / size)) };
}

function describeState(state: Float64Array, columns: Float64Array, target: Sized, start: number) {
  const size = columns.length;
  target.values.set(state, start);
  for (let i = 0; i < size; i++) {
    const row = rootMeanSquare(state.subarray(i * size, (i + 1) * size));
    for (let j = 0; j < size; j++)
      target.sizes[start + i * size + j] = Math.abs(state[i * size + j]) + row + columns[j];
  }
}

/** A stream's outputs from a state of zeros, a row at a time in float64, and its states at the given lengths. */
export function deltaReference(spec: DeltaCase, stream: number, lengths: Set<number>) {
  const { heads, keyHeads, headSize: size, kda } = spec;
  const rows = Math.max(...lengths);
  const weights = deltaWeights(spec);
  const [logs, biases, gains] = [weights.decayLog, weights.decayBias, weights.norm.weight].map(valuesOf);
  const taps = [0, 1, 2, 3].map((tap) => rowOf(weights.convolution, tap));
  const host = deltaInputs(spec, [{ stream, position: 0, rows }]);
  const inputs = Array.from({ length: rows }, (_, row) => rowOf(host, row));
  const starts = splitDeltaInputs(spec, (start) => start);

  const convolved = (row: number, start: number) => {
    const sums = new Float64Array(size);
    for (let tap = Math.max(0, 3 - row); tap < 4; tap++) {
      for (let i = 0; i < size; i++) sums[i] += taps[tap][start + i] * inputs[row + tap - 3][start + i];
    }
    return sums.map((sum) => sum * sigmoid(sum));
  };
  const withLength = (values: Float64Array, length: number) => {
    const factor = length / Math.sqrt(rootMeanSquare(values) ** 2 * size + 1e-6);
    return values.map((value) => value * factor);
  };

  const outputs = Array.from({ length: rows }, () => sized(heads * size));
  const states = new Map([...lengths].map((length) => [length, sized(heads * size * size)]));
  for (let head = 0; head < heads; head++) {
    const keyStart = Math.floor((head * keyHeads) / heads) * size;
    const state = new Float64Array(size * size);
    for (const [row, input] of inputs.entries()) {
      const parts = [
        withLength(convolved(row, starts.queries + keyStart), size ** -0.5),
        withLength(convolved(row, starts.keys + keyStart), 1),
        convolved(row, starts.values + head * size),
      ];
      const decays = new Float64Array(size).map((_, i) => {
        const gate = kda ? head * size + i : head;
        return (1 + Math.exp(input[starts.decay + gate] + biases[gate])) ** -Math.exp(logs[head]);
      });
      const { output, columns } = advance(state, parts, decays, sigmoid(input[starts.beta + head]));
      const inverse = (rootMeanSquare(output) ** 2 + weights.norm.epsilon) ** -0.5;
      const typical = rootMeanSquare(columns);
      for (let j = 0; j < size; j++) {
        const gate = input[starts.gate + head * size + j];
        const factor = inverse * gains[j] * sigmoid(gate) * (kda ? 1 : gate);
        outputs[row].values[head * size + j] = output[j] * factor;
        outputs[row].sizes[head * size + j] =
          (Math.abs(output[j]) + (columns[j] + typical) / size ** 0.5) * Math.abs(factor);
      }
      const kept = states.get(row + 1);
      if (kept) describeState(state, columns, kept, head * size * size);
    }
  }
  return { outputs, states };
}
