import { describe } from "vitest";
import { attentionStep } from "../../../src/bench/kernels/attention-case.js";
import {
  type LatentCase,
  latentData,
  placeLatentAttention,
  reserveLatentCache,
} from "../../../src/bench/kernels/latent-case.js";
import { hash } from "../../../src/bench/kernels/random.js";
import { GRAPH_SEQUENCE_ROWS } from "../../../src/program/buckets.js";
import { contextSteps, decodeOnly } from "./attention.js";
import { expectRows, readRows } from "./compare.js";
import { LatentReference } from "./latent-reference.js";
import { type DefineCase, describeCase, rememberLast, type Target } from "./targets.js";

/** No size is a whole strip of the CPU's, so heads start inside strips. */
export const SMALL = { latentSize: 48, keySize: 32, ropeSize: 16, valueSize: 80 };

// biome-ignore format: a table
const SCHEDULES = {
  brief: { contexts: [0, 30], steps: [[5, 4], [1, 1]] },
  /** Prompts, later chunks and single tokens share steps, so both forms do. */
  mixed: {
    contexts: [0, 0, 0, 0, 0],
    steps: [[1, 0, 0, 1, 0], [37, 1, 5, 0, 16], [1, 70, 2, 33, 17], [1, 1, 1, 1, 1], [0, 1, 133, 7, 1], [1, 0, 1, 1, 0]],
  },
  drafts: { contexts: [0, 62, 700, 127, 31], steps: [[3, 4, 8, 2, 1], [1, 2, 5, 7, 3]] },
  longChunks: { contexts: [2500, 0, 1023], steps: [[700, 530, 1], [40, 1, 100], [1, 1, 1]] },
  /** More prompts than one pass expands, then more queries than one pass absorbs. */
  manyPrompts: { contexts: new Array(70).fill(0), steps: [new Array(70).fill(33), new Array(70).fill(17)] },
  /** With many heads, more keys than one pass expands. */
  longPrefix: { contexts: [11_000], steps: [[200]] },
  longDecode: decodeOnly([4095, 2, 1300], 2),
  oneStream: decodeOnly([2046], 3),
  manyStreams: decodeOnly(Array.from({ length: 300 }, (_, index) => hash(index) % 70)),
  someStreams: decodeOnly(Array.from({ length: 20 }, (_, index) => hash(index) % 600)),
  /** The long ones are merged apart from the rows around them. */
  longAmongShort: decodeOnly(Array.from({ length: 70 }, (_, index) => (index === 3 || index === 5 ? 9000 : index))),
  context32k: { contexts: [32_750], steps: [[1], [17]] },
};

const CASES: [keyof typeof SCHEDULES, Omit<LatentCase, "contexts" | "steps">][] = [
  ["brief", { heads: 2, rope: 1 }],
  ["mixed", { heads: 4, rope: 1.25, sizes: SMALL, deadRows: 3, strided: true }],
  ["mixed", { heads: 1, sizes: SMALL, f8Cache: true, blockSize: 1 }],
  ["drafts", { heads: 19, rope: 1, sizes: SMALL, activations: "f32", blockSize: 4 }],
  ["oneStream", { heads: 3, rope: 1, sizes: SMALL, activations: "f32", f8Cache: true }],
  ["mixed", { heads: 16, rope: 1.25, deadRows: 3, strided: true }],
  ["mixed", { heads: 3, f8Cache: true, blockSize: 8 }],
  ["mixed", { heads: 43, rope: 1, blockSize: 64 }],
  ["mixed", { heads: 96, rope: 1, f8Cache: true, deadRows: 1 }],
  ["drafts", { heads: 16, rope: 1, deadRows: 6 }],
  ["drafts", { heads: 5, rope: 1, f8Cache: true }],
  ["drafts", { heads: 128, rope: 1, blockSize: 256 }],
  ["longChunks", { heads: 20, rope: 1, strided: true }],
  ["longChunks", { heads: 2, rope: 1, f8Cache: true }],
  ["manyPrompts", { heads: 112, rope: 1 }],
  ["longPrefix", { heads: 128, rope: 1 }],
  ["longDecode", { heads: 16, rope: 1 }],
  ["longDecode", { heads: 128, rope: 1, f8Cache: true, deadRows: 1 }],
  ["oneStream", { heads: 32 }],
  ["oneStream", { heads: 8, rope: 1, f8Cache: true, blockSize: 64 }],
  ["manyStreams", { heads: 16, rope: 1, deadRows: 20 }],
  ["manyStreams", { heads: 128, rope: 1 }],
  ["someStreams", { heads: 11, rope: 1, f8Cache: true, deadRows: 4 }],
  ["longAmongShort", { heads: 16, rope: 1, deadRows: 2 }],
  ["context32k", { heads: 16, rope: 1 }],
];

/** The first sequence's outputs. */
export function attendToLatents(target: Target, spec: LatentCase) {
  return target.use((bed) => {
    const data = latentData(spec);
    const cache = bed.write(reserveLatentCache(bed, spec, data));
    return data.paging.steps.flatMap((chunks) => {
      const op = placeLatentAttention(bed, spec, data, cache, chunks);
      bed.run([op], attentionStep(op, data.paging, chunks));
      return readRows(bed, op.output, chunks[0].rows);
    });
  });
}

const prepare = rememberLast((spec: LatentCase) => {
  const data = latentData(spec);
  const reference = new LatentReference(spec, data);
  return { data, expected: data.paging.steps.map((chunks) => reference.step(chunks)) };
});

export function defineLatentCases(define: DefineCase) {
  describe("latent attention", () => {
    for (const [schedule, shape] of CASES) {
      const spec: LatentCase = { ...shape, ...SCHEDULES[schedule] };
      const needs = { cpu: spec.sizes !== undefined, cuda: !spec.sizes && schedule !== "brief" };
      define(`${schedule} ${describeCase(shape)}`, needs, (bed, capture) => {
        const { data, expected } = prepare(spec);
        const cache = bed.write(reserveLatentCache(bed, spec, data));
        // Only the op knows the cache's order. One head fills it as well as all.
        for (const chunks of contextSteps(spec)) {
          const op = placeLatentAttention(bed, { ...spec, heads: 1 }, data, cache, chunks);
          bed.run([op], attentionStep(op, data.paging, chunks));
        }
        for (const [index, chunks] of data.paging.steps.entries()) {
          const op = placeLatentAttention(bed, spec, data, cache, chunks);
          const capturable = chunks.every(({ rows }) => rows <= GRAPH_SEQUENCE_ROWS);
          bed.run([op], attentionStep(op, data.paging, chunks), capture && capturable);
          expectRows(bed, op.output, expected[index].length, (row) => expected[index][row], { label: `step ${index}` });
        }
        readRows(bed, cache, 0);
      });
    }
  });
}
