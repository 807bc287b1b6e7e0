import type { Chunk } from "../../../src/bench/kernels/attention-case.js";
import {
  DISTINCT_HEADS,
  DISTINCT_LATENTS,
  type LatentCase,
  type LatentData,
  latentIndex,
  latentRows,
} from "../../../src/bench/kernels/latent-case.js";
import { hash } from "../../../src/bench/kernels/random.js";
import type { Expected } from "./compare.js";
import { BF16_TYPICAL, DEVIATIONS, F32_SLACK, normalized, quantized, rowOf, valuesOf } from "./numbers.js";

/** About how many multiplications to spend on one step. Past that, a seeded share of its heads is checked. */
const BUDGET = 2e7;
/** On their way to an output, kernels may round the latent, the softmax weight, a part's mean and the merged mean. */
const VALUE_ROUNDINGS = 4;
/** And on their way to a score, the latent, and the absorbed query or the expanded key. */
const SCORE_ROUNDINGS = 3;

function dot(a: ArrayLike<number>, b: ArrayLike<number>, offset = 0) {
  let sum = 0;
  for (let i = 0; i < a.length; i++) sum += a[i] * b[offset + i];
  return sum;
}

/** Values as the cache holds them. `doubt` is their squared relative error from ties in rounding to f8. */
interface Cached {
  values: Float64Array;
  doubt: number;
}

/** Makes every key and value as the model defines them, and absorbs nothing. */
export class LatentReference {
  private readonly share: number;
  /** [distinct head][distinct latent] */
  private readonly expanded: { key: Float64Array; value: Float64Array; doubt: number }[][];
  /** [sequence][position] */
  private readonly rotatedKeys: Cached[][];

  constructor(
    private readonly spec: LatentCase,
    private readonly data: LatentData,
  ) {
    const { latentSize, keySize, valueSize } = data;
    this.share = spec.activations === "f32" ? 2 * F32_SLACK : BF16_TYPICAL;
    const weights = valuesOf(data.expansion);
    const latents = Array.from({ length: DISTINCT_LATENTS }, (_, row) =>
      this.cached(normalized(rowOf(data.latents, row), data.latentNorm)),
    );
    this.expanded = Array.from({ length: Math.min(DISTINCT_HEADS, spec.heads) }, (_, head) =>
      latents.map(({ values, doubt }) => {
        const size = keySize + valueSize;
        const both = new Float64Array(size).map((_, row) => dot(values, weights, (head * size + row) * latentSize));
        return { key: both.subarray(0, keySize), value: both.subarray(keySize), doubt };
      }),
    );
    this.rotatedKeys = data.paging.lengths.map((rows, sequence) => {
      const { compressed } = latentRows({ ...spec, heads: 0 }, data, [{ sequence, position: 0, rows }]);
      return Array.from({ length: rows }, (_, position) =>
        this.cached(this.rotated(rowOf(compressed, position).subarray(latentSize), position)),
      );
    });
  }

  private cached(exact: Float64Array): Cached {
    if (!this.spec.f8Cache) return { values: exact, doubt: 0 };
    const { values, doubts } = quantized(exact, () => this.data.cacheScale, 64 * F32_SLACK);
    return { values, doubt: dot(doubts, doubts) / dot(values, values) };
  }

  private rotated(source: Float32Array, position: number) {
    const values = new Float64Array(source);
    const { frequencies } = this.data.paging;
    const gain = Math.fround(this.spec.rope ?? 1);
    for (const [pair, frequency] of frequencies ? valuesOf(frequencies).entries() : []) {
      const angle = Math.fround(position * frequency);
      const [x, y] = source.subarray(2 * pair, 2 * pair + 2);
      values[2 * pair] = gain * (x * Math.cos(angle) - y * Math.sin(angle));
      values[2 * pair + 1] = gain * (y * Math.cos(angle) + x * Math.sin(angle));
    }
    return values;
  }

  private attend(sequence: number, position: number, head: number, query: Float32Array) {
    const { keySize, ropeSize, valueSize, scale } = this.data;
    const expanded = this.expanded[head % DISTINCT_HEADS];
    const [plain, turned] = [query.subarray(0, keySize), this.rotated(query.subarray(keySize), position)];
    const plainScores = expanded.map(({ key }) => dot(plain, key));
    const keys = this.rotatedKeys[sequence].slice(0, position + 1);
    const scores = keys.map(({ values }, at) => scale * (plainScores[latentIndex(sequence, at)] + dot(turned, values)));
    const largest = scores.reduce((a, b) => Math.max(a, b));
    const total = scores.reduce((sum, score) => sum + Math.exp(score - largest), 0);

    // Keys with one latent have one value. Their errors are taken to add up in full.
    const weights = new Float64Array(DISTINCT_LATENTS);
    const weightErrors = new Float64Array(DISTINCT_LATENTS);
    const rounding = SCORE_ROUNDINGS * this.share ** 2;
    const plainVariances = expanded.map(
      ({ key, doubt }) => ((rounding + doubt) * dot(plain, plain) * dot(key, key)) / keySize,
    );
    const turnedSquare = dot(turned, turned) / ropeSize;
    for (const [at, { values, doubt }] of keys.entries()) {
      const index = latentIndex(sequence, at);
      const weight = Math.exp(scores[at] - largest) / total;
      const variance = plainVariances[index] + (rounding + doubt) * turnedSquare * dot(values, values);
      weights[index] += weight;
      weightErrors[index] += weight * scale * Math.sqrt(variance);
    }
    const output = new Float64Array(valueSize);
    for (const [index, { value }] of expanded.entries()) {
      for (let i = 0; i < valueSize; i++) output[i] += weights[index] * value[i];
    }
    const variances = new Float64Array(valueSize);
    for (const [index, { value, doubt }] of expanded.entries()) {
      const own = ((VALUE_ROUNDINGS * this.share ** 2 + doubt) * weights[index] ** 2 * dot(value, value)) / valueSize;
      for (let i = 0; i < valueSize; i++) variances[i] += own + (weightErrors[index] * (value[i] - output[i])) ** 2;
    }
    return { output, tolerances: variances.map((variance) => DEVIATIONS * Math.sqrt(variance)) };
  }

  /** The first and last rows of a chunk always have a head checked. */
  step(chunks: readonly Chunk[]): Expected[] {
    const { heads } = this.spec;
    const { keySize, ropeSize, valueSize } = this.data;
    const costOf = (keys: number) => 2 * keys * ropeSize + 3 * DISTINCT_LATENTS * (keySize + valueSize);
    const cost = chunks.reduce((sum, { position, rows }) => sum + rows * costOf(position + rows / 2), 0);
    const spacing = Math.ceil((heads * cost) / BUDGET);
    return chunks.flatMap((chunk) => {
      const { queries } = latentRows(this.spec, this.data, [chunk]);
      return Array.from({ length: chunk.rows }, (_, row) => {
        const values = new Float64Array(heads * valueSize);
        const tolerances = new Float64Array(values.length).fill(Number.NaN);
        const seed = hash(chunk.sequence, chunk.position + row);
        const all = rowOf(queries, row);
        for (let head = 0; head < heads; head++) {
          const edge = (row === 0 || row === chunk.rows - 1) && head === seed % heads;
          if (!edge && hash(seed, head) % spacing !== 0) continue;
          const query = all.subarray(head * (keySize + ropeSize), (head + 1) * (keySize + ropeSize));
          const expected = this.attend(chunk.sequence, chunk.position + row, head, query);
          values.set(expected.output, head * valueSize);
          tolerances.set(expected.tolerances, head * valueSize);
        }
        return { values, tolerances };
      });
    });
  }
}
