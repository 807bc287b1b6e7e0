import {
  type AttentionCase,
  type AttentionData,
  type Chunk,
  qkvColumnsOf,
  qkvRows,
} from "../../../src/bench/kernels/attention-case.js";
import { hash } from "../../../src/bench/kernels/random.js";
import type { HostNorm } from "../../../src/bench/kernels/testbed.js";
import type { Expected } from "./compare.js";
import {
  BF16_LARGEST,
  BF16_TYPICAL,
  DEVIATIONS,
  F32_SLACK,
  normalized,
  quantized,
  type Uncertain,
  valuesOf,
  withinShare,
} from "./numbers.js";

/** About how many multiplications to spend on one step. Past that, a seeded share of its heads is checked. */
const BUDGET = 2e6;

export class AttentionReference {
  /** The typical relative error of a query, a key or a softmax weight, as a kernel holds it. */
  private readonly share: number;
  /** For each sequence: all its rows, and for each KV head its keys and values as the cache holds them. */
  private readonly sequences: { qkv: Float32Array; keys: Uncertain[]; values: Uncertain[] }[];
  private readonly frequencies?: Float32Array;

  constructor(
    private readonly spec: AttentionCase,
    private readonly data: AttentionData,
  ) {
    this.share = spec.activations === "f32" ? F32_SLACK : BF16_TYPICAL;
    this.frequencies = data.frequencies && valuesOf(data.frequencies);
    this.sequences = data.lengths.map((rows, sequence) => {
      const qkv = valuesOf(qkvRows(spec, [{ sequence, position: 0, rows }]));
      const gather = (read: (position: number) => ArrayLike<number>) => {
        const all = new Float64Array(rows * spec.headSize);
        for (let position = 0; position < rows; position++) all.set(read(position), position * spec.headSize);
        return all;
      };
      const kvHeads = Array.from({ length: data.kvHeads }, (_, index) => spec.heads + index);
      const keys = kvHeads.map((head) => gather((position) => this.rotated(qkv, position, head, data.keyNorm)));
      const values = kvHeads.map((head) => gather((position) => this.head(qkv, position, head + data.kvHeads)));
      const keySlack = spec.activations === "f32" ? 4 * F32_SLACK : BF16_LARGEST;
      return {
        qkv,
        keys: keys.map((all) =>
          spec.f8Cache ? quantized(all, () => data.keyScale, keySlack) : withinShare(all, this.share),
        ),
        values: values.map((all) =>
          spec.f8Cache ? quantized(all, () => data.valueScale, F32_SLACK) : withinShare(all, 0),
        ),
      };
    });
  }

  private head(qkv: Float32Array, position: number, head: number) {
    const start = position * qkvColumnsOf(this.spec) + head * this.spec.headSize;
    return qkv.subarray(start, start + this.spec.headSize);
  }

  private rotated(qkv: Float32Array, position: number, head: number, norm?: HostNorm) {
    const values = normalized(this.head(qkv, position, head), norm);
    const { frequencies } = this;
    const gain = Math.fround(this.spec.rope ?? 1);
    for (let pair = 0; frequencies && pair < frequencies.length; pair++) {
      const angle = Math.fround(position * frequencies[pair]);
      const cosine = gain * Math.cos(angle);
      const sine = gain * Math.sin(angle);
      const first = values[pair];
      const second = values[pair + frequencies.length];
      values[pair] = first * cosine - second * sine;
      values[pair + frequencies.length] = second * cosine + first * sine;
    }
    return values;
  }

  private attend(sequence: number, position: number, head: number) {
    const { headSize, groupSize, groupOffset = 0, window } = this.spec;
    const { share } = this;
    const { scale } = this.data;
    const kvHead = Math.floor((head + groupOffset) / groupSize);
    const [keys, values] = [this.sequences[sequence].keys[kvHead], this.sequences[sequence].values[kvHead]];
    const query = this.rotated(this.sequences[sequence].qkv, position, head, this.data.queryNorm);
    const first = window ? Math.max(0, position + 1 - window) : 0;
    const scores = new Float64Array(position + 1 - first);
    const scoreVariances = new Float64Array(scores.length);
    for (let key = 0; key < scores.length; key++) {
      for (let i = 0, at = (first + key) * headSize; i < headSize; i++, at++) {
        const term = scale * query[i] * keys.values[at];
        const doubt = scale * query[i] * keys.doubts[at];
        scores[key] += term;
        scoreVariances[key] += doubt * doubt + term * term * share * share;
      }
    }
    const largest = scores.reduce((a, b) => Math.max(a, b));
    const weights = scores.map((score) => Math.exp(score - largest));
    const total = weights.reduce((a, b) => a + b);
    const [output, variances] = [new Float64Array(headSize), new Float64Array(headSize)];
    for (let key = 0; key < weights.length; key++) {
      const weight = weights[key] / total;
      for (let i = 0, at = (first + key) * headSize; i < headSize; i++, at++) output[i] += weight * values.values[at];
    }
    for (let key = 0; key < weights.length; key++) {
      const weight = weights[key] / total;
      for (let i = 0, at = (first + key) * headSize; i < headSize; i++, at++) {
        const pull = values.values[at] - output[i];
        const rounding = share * values.values[at];
        const doubt = values.doubts[at];
        variances[i] += weight * weight * (scoreVariances[key] * pull * pull + rounding * rounding + doubt * doubt);
      }
    }
    // Each addition of 16 keys may cut off the sum's last bit.
    const drift = (1 + weights.length / 16) * 2 ** -23;
    const tolerances = variances.map((variance, i) => DEVIATIONS * Math.sqrt(variance) + drift * Math.abs(output[i]));
    if (!this.spec.gated) return { output, tolerances };
    const gates = this.head(this.sequences[sequence].qkv, position, this.spec.heads + 2 * this.data.kvHeads + head);
    const gated = (value: number, i: number) => value / (1 + Math.exp(-gates[i]));
    return { output: output.map(gated), tolerances: tolerances.map(gated) };
  }

  /** The first and last rows of a chunk always have a head checked. */
  step(chunks: readonly Chunk[]): Expected[] {
    const { heads, headSize, window = Infinity } = this.spec;
    const keys = chunks.reduce((sum, { position, rows }) => sum + rows * Math.min(window, position + rows / 2), 0);
    const spacing = Math.ceil((keys * heads * headSize) / BUDGET);
    return chunks.flatMap(({ sequence, position, rows }) =>
      Array.from({ length: rows }, (_, row) => {
        const values = new Float64Array(heads * headSize);
        const tolerances = new Float64Array(values.length).fill(Number.NaN);
        const seed = hash(sequence, position + row);
        for (let head = 0; head < heads; head++) {
          const edge = (row === 0 || row === rows - 1) && head === seed % heads;
          if (!edge && hash(seed, head) % spacing !== 0) continue;
          const expected = this.attend(sequence, position + row, head);
          values.set(expected.output, head * headSize);
          tolerances.set(expected.tolerances, head * headSize);
        }
        return { values, tolerances };
      }),
    );
  }
}
