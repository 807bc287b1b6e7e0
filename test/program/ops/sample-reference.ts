import type { SampleData } from "../../../src/bench/kernels/sample-case.js";

type Sequence = SampleData["sequences"][number];

const GOLDEN = 0x9e3779b97f4a7c15n;

function splitMix(input: bigint) {
  let x = BigInt.asUintN(64, input);
  x = BigInt.asUintN(64, (x ^ (x >> 30n)) * 0xbf58476d1ce4e5b9n);
  x = BigInt.asUintN(64, (x ^ (x >> 27n)) * 0x94d049bb133111ebn);
  return x ^ (x >> 31n);
}

/** The Gumbel noise that native/core/noise.h defines. */
function noiseOf({ seed, position }: Sequence) {
  const key = splitMix(splitMix(seed) + GOLDEN * BigInt(position + 1));
  return (token: number) => {
    const bits = Number(splitMix(key + GOLDEN * BigInt(token + 1)) >> 32n);
    return -Math.log(-Math.log1p(-Math.min((bits + 0.5) / 2 ** 32, 1 - 2 ** -24)));
  };
}

function adjusted(logits: Float32Array, sequence: Sequence, history: Float32Array) {
  const { allowed, repetitionPenalty = 1, frequencyPenalty = 0, presencePenalty = 0 } = sequence;
  const values = new Float64Array(logits);
  if (allowed) {
    values.fill(-Infinity);
    for (const token of allowed) values[token] = logits[token];
  }
  for (const token of values.keys()) if (sequence.permits?.(token) === false) values[token] = -Infinity;
  for (const [token, bias] of sequence.biases ?? []) values[token] += bias;
  const known = history.subarray(0, sequence.position + 1);
  for (const token of new Set(known)) {
    values[token] *= values[token] > 0 ? 1 / repetitionPenalty : repetitionPenalty;
    const count = known.subarray(sequence.promptLength).filter((other) => other === token).length;
    values[token] -= count * frequencyPenalty + (count > 0 ? presencePenalty : 0);
  }
  return values;
}

function largestOf(values: Float32Array | Float64Array) {
  let largest = -Infinity;
  for (let token = 0; token < values.length; token++) largest = Math.max(largest, values[token]);
  return largest;
}

/** The lowest scaled logits that min-p, top-k and top-p keep, if they lean towards cutting and towards keeping. */
function cutsOf(scaled: Float64Array, { minP = 0, topK = 0, topP = 1 }: Sequence) {
  const descending = topK > 0 || topP < 1 ? scaled.slice().sort().reverse() : undefined;
  return [-1, 1].map((lean) => {
    let cut = Math.max(Math.log(minP) - lean * 1e-4, -Number.MAX_VALUE);
    if (!descending) return cut;
    if (topK > 0 && topK <= scaled.length) cut = Math.max(cut, descending[topK - 1]);
    if (topP === 1) return cut;
    let lacking = 0;
    for (let rank = 0; descending[rank] >= cut; rank++) lacking += Math.exp(descending[rank]);
    lacking *= topP * (1 + lean * 2e-4);
    for (let rank = 0; descending[rank] >= cut; rank++) {
      lacking -= Math.exp(descending[rank]);
      if (lacking <= 0) return descending[rank];
    }
    return cut;
  });
}

/** The tokens that a draw may give: one, unless FP32 could decide a near-tie either way. None if it must fail. */
export function acceptableTokens(logits: Float32Array, sequence: Sequence, history: Float32Array): number[] {
  if (!Number.isFinite(largestOf(logits))) return [];
  if (sequence.scores) return [history[sequence.position + 1]];
  const values = adjusted(logits, sequence, history);
  const largest = largestOf(values);
  if (!Number.isFinite(largest)) return [];
  const temperature = Math.fround(sequence.temperature ?? 0);
  if (temperature === 0) return [values.indexOf(largest)];

  const scaled = values.map((value) => (value - largest) / temperature);
  const [strictCut, lenientCut] = cutsOf(scaled, sequence);
  const noise = noiseOf(sequence);
  const NEAR_TIE = 1e-4;
  const contenders: { token: number; score: number }[] = [];
  let best = -Infinity;
  for (let token = 0; token < scaled.length; token++) {
    if (scaled[token] < lenientCut) continue;
    const score = scaled[token] + noise(token);
    if (score >= best - NEAR_TIE) contenders.push({ token, score });
    if (scaled[token] >= Math.min(strictCut, 0)) best = Math.max(best, score);
  }
  return contenders.filter(({ score }) => score >= best - NEAR_TIE).map(({ token }) => token);
}

export function logprobsOf(logits: Float32Array, topCount: number) {
  const largest = largestOf(logits);
  const logTotal = largest + Math.log(logits.reduce((sum, logit) => sum + Math.exp(logit - largest), 0));
  const lowest = topCount > 0 ? logits.slice().sort()[logits.length - topCount] : Infinity;
  const contenders: number[] = [];
  for (let token = 0; token < logits.length; token++) if (logits[token] >= lowest) contenders.push(token);
  return {
    logprobOf: (token: number) => logits[token] - logTotal,
    rankOf: (token: number) => logits.reduce((rank, logit) => rank + Number(logit > logits[token]), 1),
    top: contenders.sort((a, b) => logits[b] - logits[a] || a - b).slice(0, topCount),
  };
}
