import { readFileSync } from "node:fs";
import { describe, expect } from "vitest";
import { hostTensor } from "../../../src/bench/kernels/random.js";
import type { Testbed } from "../../../src/bench/kernels/testbed.js";
import type { RoutingSpec } from "../../../src/layers/routing.js";
import { decodeStep } from "../../../src/program/build-step.js";
import { EXPERT_ROW_MULTIPLE, type ExpertsOp, ROW_GROUP } from "../../../src/program/ops.js";
import { sliceColumns } from "../../../src/program/tensors.js";
import { expectRows, readRows } from "./compare.js";
import { BF16_LARGEST } from "./numbers.js";
import type { DefineCase } from "./targets.js";

const SOFTMAX = { scores: "softmax", normalize: true, scale: 1 } as const;
const SIGMOID = { scores: "sigmoid", normalize: true, bias: true } as const;

// biome-ignore format: a table
export const ROUTERS = {
  "Qwen3-MoE": { ...SOFTMAX, experts: 128, chosen: 8 },
  "Qwen3-Next": { ...SOFTMAX, experts: 512, chosen: 10 },
  "DeepSeek-V2-Lite": { ...SOFTMAX, experts: 64, chosen: 6, normalize: false },
  "DeepSeek-V2": { ...SOFTMAX, experts: 160, chosen: 6, normalize: false, scale: 16, groups: { count: 8, kept: 3, rankBy: "best" } },
  "DeepSeek-V3": { ...SIGMOID, experts: 256, chosen: 8, scale: 2.5, groups: { count: 8, kept: 4, rankBy: "bestTwo" } },
  "Kimi-Linear": { ...SIGMOID, experts: 256, chosen: 8, scale: 2.446 },
} as const;

/** For each token, "expert:weight" pairs. */
const EXPECTED: Record<string, string[]> = JSON.parse(
  readFileSync(new URL("./routers/expected.json", import.meta.url), "utf8"),
);

/** The experts that one op holds, and its width. */
const HELD = 16;

function scattered(first: number, count: number) {
  return new Float32Array(count).map((_, i) => (((first + i) ** 2 * 7919 + (first + i) * 104_729) % 65_521) / 8192 - 4);
}

function filled(rows: number, columns: number, valueAt: (row: number, column: number) => number) {
  const values = new Float32Array(rows * columns).map((_, i) => valueAt(Math.floor(i / columns), i % columns));
  return hostTensor("bf16", rows, values);
}

/** Gives a tensor whose column e holds expert e's weight: each expert turns an input of ones into a 1 in its column. */
function showWeights(bed: Testbed, capture: boolean, spec: RoutingSpec & { bias?: boolean }, logits: Float32Array) {
  const rows = logits.length / spec.experts;
  const stack = (columns: number, firstColumnAt: (member: number, row: number) => number) => {
    const valueAt = (row: number, column: number) =>
      column === 0 ? firstColumnAt(Math.floor(row / EXPERT_ROW_MULTIPLE), row % EXPERT_ROW_MULTIPLE) : 0;
    return { weight: bed.matrix(filled(HELD * EXPERT_ROW_MULTIPLE, columns, valueAt)) };
  };
  const bias = hostTensor(
    "f32",
    1,
    scattered(0, spec.experts).map((value) => value / 16),
  );
  const common: Omit<ExpertsOp, "firstExpert" | "output"> = {
    op: "experts",
    input: bed.tensor(filled(rows, HELD, () => 1)),
    norm: bed.norm({ kind: "rms", weight: hostTensor("f32", 1, new Float32Array(HELD).fill(1)), epsilon: 0 }),
    logits: bed.tensor(hostTensor("f32", rows, logits)),
    routing: { ...spec, bias: spec.bias ? bed.dense(bias) : undefined },
    routedCount: HELD,
    shared: false,
    // silu(32) is 32.
    gateUp: stack(HELD, (_, row) => (row < ROW_GROUP ? 32 : 1 / 32)),
    down: stack(ROW_GROUP, (member, row) => Number(row === member)),
    quantize: false,
    gain: 1,
  };
  const output = bed.poisoned("bf16", rows, spec.experts);
  const ops = Array.from({ length: spec.experts / HELD }, (_, index) => ({
    ...common,
    firstExpert: index * HELD,
    output: sliceColumns(output, index * HELD, HELD),
  }));
  bed.run(ops, decodeStep(rows), capture);
  return output;
}

export function defineRouterCases(define: DefineCase) {
  describe("experts' routing", () => {
    for (const rows of [8, 12]) {
      for (const [name, spec] of Object.entries(ROUTERS)) {
        define(`picks transformers' experts for ${name}: rows=${rows}`, {}, (bed, capture) => {
          const output = showWeights(bed, capture, spec, scattered(spec.experts, rows * spec.experts));
          expectRows(bed, output, rows, (row) => {
            const values = new Float64Array(spec.experts);
            for (const [expert, weight] of EXPECTED[name][row].split(" ").map((pair) => pair.split(":"))) {
              values[Number(expert)] = Number(weight);
            }
            return { values, tolerances: values.map((weight) => weight * BF16_LARGEST) };
          });
        });
      }

      const grouped = {
        ...SOFTMAX,
        experts: 96,
        chosen: 4,
        groups: { count: 32, kept: 2, rankBy: "bestTwo" },
      } as const;
      define(`gives equal keys to the lower index: rows=${rows}`, {}, (bed, capture) => {
        const logits = new Float32Array(rows * grouped.experts).map((_, i) => Number(i % grouped.experts >= 30));
        const values = new Float32Array(grouped.experts).fill(1 / 4, 30, 34);
        expectRows(bed, showWeights(bed, capture, grouped, logits), rows, () => ({ values }));
      });

      for (const scores of ["softmax", "sigmoid"] as const) {
        define(`passes a NaN among ${scores} logits to its own row alone: rows=${rows}`, {}, (bed, capture) => {
          const logits = scattered(0, rows * grouped.experts);
          logits[3 * grouped.experts + 50] = Number.NaN;
          const output = readRows(bed, showWeights(bed, capture, { ...grouped, scores }, logits));
          expect(output.flatMap((values, row) => (values.some(Number.isNaN) ? [row] : []))).toEqual([3]);
        });
      }
    }
  });
}
