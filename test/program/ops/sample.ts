import { describe, expect } from "vitest";
import { hostTensor, randomTensor } from "../../../src/bench/kernels/random.js";
import {
  placeSample,
  type SampleCase,
  type SampleRequest,
  sampleData,
  sampleStep,
} from "../../../src/bench/kernels/sample-case.js";
import { buildStep } from "../../../src/program/build-step.js";
import { FAILED_TOKEN, RESULT_WORDS, ResultField } from "../../../src/program/step-layout.js";
import { expectRows } from "./compare.js";
import { rowOf } from "./numbers.js";
import { acceptableTokens, logprobsOf } from "./sample-reference.js";
import { type DefineCase, rememberLast } from "./targets.js";

const change = (map: (logit: number) => number) => (logits: Float32Array) => logits.set(logits.map(map));
const tied = change((logit) => Math.round(logit / 2));
const negative = change((logit) => logit - 14);
const put = (value: number, at: number) => (logits: Float32Array) => logits.fill(value, at, at + 1 || undefined);
const onlyThree = (logits: Float32Array) => logits.fill(-Infinity, 0, -3);
const everyThird = Array.from({ length: 86 }, (_, index) => 258 - 3 * index);

const REQUESTS = {
  greedy: [{}, { edit: tied }, { edit: negative }, { edit: put(30, -1) }, { edit: change(() => 0) }],
  temperature: [{ temperature: 1 }, { temperature: 0.6 }, { temperature: 2, seed: 0n }, { temperature: 1e6 }],
  "tiny temperature": [{ temperature: 1e-30 }, { temperature: 1e-37, topP: 0.9 }, { temperature: 1e-5, topK: 5 }],
  "top-k": [1, 2, 3, 50, 5_000_000].map((topK) => ({ temperature: 3, topK })),
  "top-p": [1e-6, 0.1, 0.3, 0.6, 0.95].map((topP) => ({ temperature: 1.2, topP })),
  "min-p": [1, 0.7, 0.3, 0.01].map((minP) => ({ temperature: 1.5, minP })),
  "all cuts": [
    { temperature: 2, topK: 6, topP: 0.5 },
    { temperature: 2, minP: 0.5, topP: 0.4 },
    { temperature: 0.8, minP: 0.02, topK: 40, topP: 0.9 },
  ],
  "ties at a cut": [
    { temperature: 1, topK: 1, edit: tied },
    { temperature: 1, topP: 1e-3, edit: tied },
    { temperature: 1, minP: 1, edit: tied },
  ],
  penalties: [
    { repetitionPenalty: 1.3 },
    { repetitionPenalty: 1.8, edit: negative },
    { repetitionPenalty: 0.8, temperature: 1 },
    { frequencyPenalty: 0.7 },
    { frequencyPenalty: -0.9 },
    { presencePenalty: 1.5, topCount: 2 },
    { repetitionPenalty: 1.2, frequencyPenalty: 0.3, presencePenalty: -0.6, temperature: 0.7, topP: 0.8 },
  ],
  "biases and allowed tokens": [
    { biases: [[7, 100]], topCount: 1 },
    { biases: everyThird.map((token) => [token, token % 2 ? 7.5 : -Infinity] as const), temperature: 1 },
    { allowed: everyThird, temperature: 1, topK: 4 },
    { allowed: [258], topCount: 0 },
    {
      allowed: [5, 200, 9],
      biases: [
        [6, 100],
        [200, 3],
      ],
      repetitionPenalty: 2,
    },
    { allowed: [3, 4], temperature: 1, topK: 10, topP: 0.99 },
  ],
  masks: [
    { permits: (token) => token === 31, topCount: 2 },
    { permits: (token) => token >= 258, temperature: 1 },
    { permits: () => false },
    { permits: (token) => token % 2 === 0, allowed: everyThird, biases: [[3, 100]] },
    { permits: (token) => token % 7 === 3, temperature: 1, topK: 4, repetitionPenalty: 1.3 },
    { permits: (token) => token % 33 < 2 },
  ],
  logprobs: [
    { topCount: 20 },
    { topCount: 0, temperature: 2 },
    { topCount: 5, scores: true },
    { topCount: 20, edit: tied, temperature: 1 },
    { topCount: 5, edit: onlyThree },
    { scores: true },
  ],
  "broken rows": [
    { edit: put(Number.NaN, 100) },
    { temperature: 1, topCount: 3 },
    { edit: put(Number.NaN, -1), temperature: 1, topP: 0.9, topCount: 5 },
    { edit: put(Infinity, 0), allowed: [9] },
    { edit: put(Number.NaN, 17), scores: true },
    { edit: change(() => -Infinity) },
    { allowed: [4], biases: [[4, -Infinity]], temperature: 1 },
    { edit: onlyThree, temperature: 1 },
  ],
} satisfies Record<string, SampleRequest[]>;

const EVERYTHING: SampleRequest[] = Object.values(REQUESTS).flat();

const CASES: [string, SampleCase][] = [
  ...Object.entries(REQUESTS).flatMap(([name, requests]): typeof CASES => [
    [name, { vocabulary: 259, outputs: 120, requests, deadRows: 8 }],
    [name, { vocabulary: 128_256, outputs: 1, requests: requests.slice(-2) }],
  ]),
  ["everything", { vocabulary: 50_257, outputs: 11, requests: EVERYTHING.filter((_, index) => index % 5 === 2) }],
  ["everything", { vocabulary: 32_003, outputs: 28, requests: EVERYTHING.filter((_, index) => index % 2 === 1) }],
  ["everything", { vocabulary: 128_256, outputs: 104, requests: EVERYTHING.flatMap((request) => [request, {}]) }],
];

const prepare = rememberLast((spec: SampleCase) => {
  const data = sampleData(spec);
  const expected = data.sequences.map((sequence, index) => {
    const logits = rowOf(data.logits, index);
    const tokens = acceptableTokens(logits, sequence, rowOf(data.history, sequence.slot));
    const { topCount = -1 } = sequence;
    return { tokens, logprobs: topCount >= 0 && tokens.length > 0 ? logprobsOf(logits, topCount) : undefined };
  });
  return { data, expected };
});

function expectLogprobs(result: Int32Array, { logprobOf, rankOf, top }: ReturnType<typeof logprobsOf>, label: string) {
  const floats = new Float32Array(result.buffer, result.byteOffset, result.length);
  const token = result[ResultField.token];
  expect(floats[ResultField.logprob], `${label}: logprob`).toBeCloseTo(logprobOf(token), 4);
  expect(result[ResultField.rank], `${label}: rank`).toBe(rankOf(token));
  expect(
    top.map((_, place) => result[ResultField.top + 2 * place]),
    `${label}: top tokens`,
  ).toEqual(top);
  for (const [place, other] of top.entries()) {
    expect(floats[ResultField.top + 2 * place + 1], `${label}: top ${place}`).toBeCloseTo(logprobOf(other), 4);
  }
}

function resultAt(results: Int32Array, index: number) {
  return results.subarray(index * RESULT_WORDS, (index + 1) * RESULT_WORDS);
}

export function defineSampleCases(define: DefineCase) {
  describe("sample", () => {
    for (const [name, spec] of CASES) {
      define(`${name}: vocabulary=${spec.vocabulary} outputs=${spec.outputs}`, {}, (bed, capture) => {
        const { data, expected } = prepare(spec);
        const op = placeSample(bed, spec, data);
        const results = new Int32Array(spec.outputs * RESULT_WORDS).fill(-7);
        bed.run([op], sampleStep(data), capture, results);
        const histories = data.sequences.map((_, slot) => rowOf(data.history, slot));
        for (const [index, sequence] of data.sequences.entries()) {
          const { tokens, logprobs } = expected[index];
          const request = JSON.stringify(spec.requests[index % spec.requests.length], (_, value) =>
            typeof value === "function" || typeof value === "bigint" ? "..." : value,
          );
          const label = `output ${index} ${request.slice(0, 120)}`;
          const result = resultAt(results, index);
          const token = result[ResultField.token];
          expect(token, label).toBeOneOf(tokens.length > 0 ? tokens : [FAILED_TOKEN]);
          if (logprobs) expectLogprobs(result, logprobs, label);
          if (!sequence.scores) histories[sequence.slot][sequence.position + 1] = Math.max(token, 0);
        }
        expectRows(bed, op.history, spec.outputs, (slot) => ({ values: histories[slot] }), { label: "history" });
      });
    }

    define("scores a prompt's rows, and draws after the last", { direct: true }, (bed) => {
      const prompt = [11, 250, 3, 3, 97, 140];
      const logits = randomTensor("f32", 3, 260, 1);
      const history = bed.dense(hostTensor("i32", 2, Float32Array.of(...prompt.map(() => 0), ...prompt)));
      const outputs = [0, 1, 2].map((row) => ({ row, draws: row === 2, topCount: 2 }));
      const step = buildStep([
        { slot: 0, rows: 2 },
        { slot: 1, position: 2, rows: 3, outputs },
      ]);
      const results = new Int32Array(3 * RESULT_WORDS);
      bed.run([{ op: "sample", logits: bed.tensor(logits), vocabulary: 260, history }], step, false, results);
      const references = outputs.map(({ row }) => logprobsOf(rowOf(logits, row), 2));
      const tokens = [prompt[3], prompt[4], references[2].top[0]];
      expect(outputs.map(({ row }) => resultAt(results, row)[ResultField.token])).toEqual(tokens);
      for (const { row } of outputs) expectLogprobs(resultAt(results, row), references[row], `row ${row}`);
      expectRows(bed, history, 2, (slot) => ({ values: slot ? prompt.with(5, tokens[2]) : prompt.map(() => 0) }));
    });
  });
}
