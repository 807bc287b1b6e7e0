import { describe } from "vitest";
import {
  type AttentionCase,
  attentionData,
  attentionStep,
  placeAttention,
  reserveCache,
} from "../../../src/bench/kernels/attention-case.js";
import { hash } from "../../../src/bench/kernels/random.js";
import { GRAPH_SEQUENCE_ROWS } from "../../../src/program/buckets.js";
import { AttentionReference } from "./attention-reference.js";
import { expectRows, readRows } from "./compare.js";
import { type DefineCase, describeCase, LIMITS, rememberLast } from "./targets.js";

const CUDA_HEAD_SIZES = [32, 64, 96, 128, 256];

export function decodeOnly(contexts: number[], steps = 1) {
  return { contexts, steps: Array.from({ length: steps }, () => contexts.map(() => 1)) };
}

const SCHEDULES = {
  /** Prompts, later chunks and single tokens share steps, and sequences come and go. */
  mixed: {
    contexts: [0, 0, 0, 0, 0],
    steps: [
      [1, 0, 0, 1, 0],
      [37, 1, 5, 0, 16],
      [1, 70, 2, 1, 17],
      [1, 1, 1, 1, 1],
      [0, 1, 133, 7, 1],
      [1, 0, 1, 1, 0],
    ],
  },
  prompt: { contexts: [0], steps: [[530], [1], [1]] },
  longChunks: {
    contexts: [2500, 0, 1023],
    steps: [
      [150, 300, 1],
      [1, 1, 1],
    ],
  },
  longDecode: decodeOnly([4095, 2, 1300], 2),
  oneStream: decodeOnly([2046], 3),
  shortStream: { contexts: [254], steps: [[1], [4], [1]] },
  manyStreams: decodeOnly(Array.from({ length: 150 }, (_, index) => hash(index) % 70)),
  someStreams: decodeOnly(Array.from({ length: 20 }, (_, index) => hash(index) % 600)),
  /** A token and its drafts, across the edges of pages and of a kernel's ranges of keys. */
  drafts: {
    contexts: [0, 61, 125, 1021],
    steps: [
      [8, 5, 2, 5],
      [3, 1, 8, 8],
      [0, 0, 0, 5],
      [0, 7, 0, 0],
    ],
  },
  /** Short chunks after long prefixes, whose keys are split. */
  chatTurns: {
    contexts: [5000, 3000],
    steps: [
      [9, 0],
      [40, 150],
    ],
  },
  /** Several blocks of queries for each multiprocessor, most with one tile of keys. */
  manyPrompts: {
    contexts: [0, 300, ...new Array(90).fill(0)],
    steps: [[700, 200, ...Array.from({ length: 90 }, (_, index) => 1 + (hash(index) % 30))]],
  },
  /** So long that queries are rotated as they are attended for. */
  longPrompt: { contexts: [0, 1000, 7, 0], steps: [[2100, 200, 1, 20]] },
  /**
   * Two runs of sequences that share blocks, around one that does not. In the second step, one has many rows. This and
   * the next are just long enough for CUDA to read shared keys once.
   */
  sharedPrefixes: {
    contexts: [4100, 4096, 4700, ...new Array(9).fill(4111), 50, 1200, 1300, 1400],
    shared: [...new Array(12).fill(4096), 0, 1200, 1200, 1200],
    steps: [
      [1, 1, 1, ...new Array(9).fill(2), 1, 1, 5, 1],
      [...new Array(12).fill(1), 40, 1, 1, 1],
    ],
  },
  /** With a wide group of heads, even the rows of one sequence share their keys. */
  longDrafts: { contexts: [8000, 8100, 8000, 8003], shared: [0, 8000, 8000, 8000], steps: [[8, 8, 8, 8]] },
  context32k: { contexts: [32_750], steps: [[1], [17]] },
};

const CASES: [keyof typeof SCHEDULES, Omit<AttentionCase, "contexts" | "steps">][] = [
  ...CUDA_HEAD_SIZES.flatMap((headSize): typeof CASES => [
    ["mixed", { heads: 4, groupSize: 2, headSize, rope: 1 }],
    ["mixed", { heads: 3, groupSize: 3, headSize, rope: 1.25, norms: true, f8Cache: true, deadRows: 3, strided: true }],
  ]),
  ["mixed", { heads: 3, groupSize: 1, headSize: 64 }],
  ["mixed", { heads: 9, groupSize: 3, headSize: 64, rope: 1, blockSize: 4 }],
  ["mixed", { heads: 2, groupSize: 2, headSize: 32, rope: 1, blockSize: 1 }],
  ["mixed", { heads: 4, groupSize: 4, headSize: 128, rope: 1, blockSize: 4, f8Cache: true }],
  ["mixed", { heads: 14, groupSize: 7, headSize: 64, rope: 1, blockSize: 64, norms: true }],
  ["mixed", { heads: 5, groupSize: 3, groupOffset: 2, headSize: 64, rope: 1, strided: true }],
  ["mixed", { heads: 2, groupSize: 8, groupOffset: 3, headSize: 128, rope: 1 }],
  ["mixed", { heads: 48, groupSize: 48, headSize: 128, deadRows: 2 }],
  ["mixed", { heads: 4, groupSize: 2, headSize: 64, rope: 1, window: 1 }],
  ["mixed", { heads: 4, groupSize: 2, headSize: 64, rope: 1, window: 21, blockSize: 4 }],
  ["mixed", { heads: 4, groupSize: 4, headSize: 128, rope: 1, f8Output: true, strided: true }],
  ["mixed", { heads: 4, groupSize: 2, headSize: 64, rope: 1, f8Output: true, f8Cache: true }],
  ["mixed", { heads: 8, groupSize: 8, headSize: 256, rope: 1, rotated: 64, norms: true, gated: true }],
  ["mixed", { heads: 4, groupSize: 2, headSize: 32, rope: 1.25, rotated: 8, gated: true, f8Cache: true }],
  ["mixed", { heads: 3, groupSize: 3, headSize: 128, rope: 1, rotated: 64, gated: true, f8Output: true }],
  ["mixed", { heads: 4, groupSize: 2, headSize: 22, rope: 1.25, rotated: 6, gated: true, activations: "f32" }],
  ["prompt", { heads: 8, groupSize: 4, headSize: 128, rope: 1 }],
  ["prompt", { heads: 4, groupSize: 2, headSize: 64, rope: 1, window: 130, f8Cache: true, blockSize: 64 }],
  ["prompt", { heads: 2, groupSize: 1, headSize: 256, rope: 1, norms: true, blockSize: 256 }],
  ["prompt", { heads: 8, groupSize: 4, headSize: 256, rope: 1, rotated: 64, gated: true, f8Cache: true }],
  ["drafts", { heads: 8, groupSize: 4, headSize: 128, rope: 1, norms: true, deadRows: 3 }],
  ["drafts", { heads: 7, groupSize: 7, headSize: 64, rope: 1, window: 70, f8Cache: true, blockSize: 4 }],
  ["drafts", { heads: 8, groupSize: 8, headSize: 256, rope: 1, rotated: 64, gated: true }],
  ["drafts", { heads: 48, groupSize: 48, headSize: 128, f8Cache: true }],
  ["longChunks", { heads: 4, groupSize: 4, headSize: 128, rope: 1 }],
  ["longChunks", { heads: 3, groupSize: 3, headSize: 64, rope: 1, window: 700, f8Cache: true }],
  ["chatTurns", { heads: 7, groupSize: 7, headSize: 128, rope: 1, f8Cache: true, f8Output: true }],
  ["chatTurns", { heads: 2, groupSize: 2, headSize: 256, rope: 1, rotated: 64, gated: true }],
  ["chatTurns", { heads: 3, groupSize: 2, groupOffset: 1, headSize: 96, rope: 1, window: 300 }],
  ["sharedPrefixes", { heads: 10, groupSize: 1, headSize: 64, deadRows: 2 }],
  ["longDrafts", { heads: 48, groupSize: 48, headSize: 64, rope: 1, f8Cache: true }],
  ["longPrompt", { heads: 10, groupSize: 5, headSize: 128, rope: 1.25, norms: true }],
  ["longPrompt", { heads: 2, groupSize: 1, headSize: 64, rope: 1, rotated: 32, gated: true, f8Cache: true }],
  ["manyPrompts", { heads: 8, groupSize: 2, headSize: 128, rope: 1.25, norms: true }],
  ["manyPrompts", { heads: 6, groupSize: 1, headSize: 64, rope: 1, rotated: 32, gated: true, f8Cache: true }],
  ["manyPrompts", { heads: 4, groupSize: 1, headSize: 256, rope: 1, f8Cache: true }],
  ["longDecode", { heads: 8, groupSize: 4, headSize: 128, rope: 1, norms: true }],
  ["longDecode", { heads: 48, groupSize: 48, headSize: 128, f8Cache: true, deadRows: 1 }],
  ["longDecode", { heads: 2, groupSize: 2, headSize: 96, rope: 1, window: 1000, blockSize: 4 }],
  ["oneStream", { heads: 16, groupSize: 4, headSize: 64, rope: 1 }],
  ["oneStream", { heads: 4, groupSize: 4, headSize: 128, rope: 1, f8Cache: true, f8Output: true, blockSize: 64 }],
  ...CUDA_HEAD_SIZES.flatMap((headSize): typeof CASES => [
    ["shortStream", { heads: 4, groupSize: 2, headSize, rope: 1, norms: true }],
    ["shortStream", { heads: 2, groupSize: 2, headSize, rope: 1, gated: true, f8Cache: true, blockSize: 4 }],
  ]),
  ["manyStreams", { heads: 8, groupSize: 4, headSize: 128, rope: 1, deadRows: 10 }],
  ["someStreams", { heads: 6, groupSize: 3, headSize: 64, rope: 1, f8Cache: true, deadRows: 4 }],
  ["context32k", { heads: 4, groupSize: 4, headSize: 64, rope: 1, f8Cache: true, mean: 0.5 }],
  ["mixed", { heads: 3, groupSize: 3, headSize: 2, rope: 1 }],
  ["mixed", { heads: 4, groupSize: 2, headSize: 22, rope: 1, norms: true, f8Cache: true }],
  ["mixed", { heads: 4, groupSize: 2, headSize: 80, rope: 1, norms: true }],
  ["mixed", { heads: 4, groupSize: 2, headSize: 64, rope: 1.25, norms: true, activations: "f32" }],
  ["mixed", { heads: 3, groupSize: 2, headSize: 10, rope: 1, window: 21, activations: "f32", blockSize: 4 }],
  ["mixed", { heads: 2, groupSize: 2, headSize: 32, activations: "f32", f8Cache: true }],
  ["longChunks", { heads: 2, groupSize: 2, headSize: 32, rope: 1, activations: "f32" }],
];

const prepare = rememberLast((spec: AttentionCase) => {
  const data = attentionData(spec);
  const reference = new AttentionReference(spec, data);
  return { data, expected: data.steps.map((chunks) => reference.step(chunks)) };
});

/** The contexts, in steps that are as full as they can be. */
export function contextSteps({ contexts }: Pick<AttentionCase, "contexts">) {
  const steps = [];
  let room = 0;
  for (const [sequence, length] of contexts.entries()) {
    for (let position = 0; position < length; ) {
      if (room === 0) steps.push([] as { sequence: number; position: number; rows: number }[]);
      room ||= LIMITS.tokens;
      const rows = Math.min(room, length - position);
      steps[steps.length - 1].push({ sequence, position, rows });
      position += rows;
      room -= rows;
    }
  }
  return steps;
}

export function defineAttentionCases(define: DefineCase) {
  describe("attention", () => {
    for (const [schedule, shape] of CASES) {
      const spec: AttentionCase = { ...shape, ...SCHEDULES[schedule] };
      const cpu = spec.activations === "f32" || !CUDA_HEAD_SIZES.includes(spec.headSize);
      define(
        `${schedule} ${describeCase(shape)}`,
        { cpu, cuda: spec.shared !== undefined, fp8Activations: spec.f8Output },
        (bed, capture) => {
          const { data, expected } = prepare(spec);
          const cache = bed.write(reserveCache(bed, spec, data));
          // Only the op knows the cache's order. With a window of 1, it fills a long context at little cost.
          for (const chunks of contextSteps(spec)) {
            const op = { ...placeAttention(bed, spec, data, cache, chunks), window: 1 };
            bed.run([op], attentionStep(op, data, chunks));
          }
          for (const [index, chunks] of data.steps.entries()) {
            const op = placeAttention(bed, spec, data, cache, chunks);
            bed.run(
              [op],
              attentionStep(op, data, chunks),
              capture && chunks.every(({ rows }) => rows <= GRAPH_SEQUENCE_ROWS),
            );
            const layout = chunks.slice(0, 6).map(({ position, rows }) => `${rows} at ${position}`);
            const label = `step ${index} (${layout.join(", ")})`;
            expectRows(bed, op.output, expected[index].length, (row) => expected[index][row], {
              scale: op.outputScale,
              label,
            });
          }
          readRows(bed, cache, 0);
        },
      );
    }
  });
}
