import { describe, expect } from "vitest";
import { type ExpertsCase, expertsData, placeExperts } from "../../../src/bench/kernels/experts-case.js";
import type { HostTensor } from "../../../src/bench/kernels/random.js";
import { decodeStep } from "../../../src/program/build-step.js";
import type { ExpertsOp } from "../../../src/program/ops.js";
import { type Expected, expectRows, readRows } from "./compare.js";
import { expertsReference } from "./experts-reference.js";
import { DEVIATIONS, rowOf } from "./numbers.js";
import { ROUTERS } from "./routers.js";
import { type DefineCase, describeCase, type Needs, rememberLast } from "./targets.js";

type Format = Pick<ExpertsCase, "weights" | "quantize" | "input">;
type Layer = Omit<ExpertsCase, "rows" | keyof Format>;

const FORMATS: Format[] = [
  { weights: "bf16" },
  { weights: "row" },
  { weights: "block" },
  { weights: "vector" },
  { weights: "sparse" },
  { weights: "fp4" },
  { weights: "row", quantize: true },
  { weights: "block", quantize: true },
  { weights: "vector", quantize: true },
  { weights: "sparse", quantize: true },
  { weights: "fp4", quantize: true },
  { weights: "grouped", quantize: true },
  { weights: "f32", input: "f32" },
  { weights: "block", input: "f32" },
  { weights: "grouped" },
];

const FEW = { experts: 6, chosen: 2, scores: "softmax", normalize: true, scale: 1 } as const;
const GROUPED = {
  ...ROUTERS["DeepSeek-V3"],
  experts: 12,
  chosen: 3,
  groups: { count: 4, kept: 2, rankBy: "bestTwo" },
} as const;

const LAYERS: Layer[] = [
  { ...FEW, hidden: 256, width: 128, residual: true },
  { ...FEW, hidden: 328, width: 200, shared: "gated", favoured: 2, deadRows: 3, strided: true },
  { ...GROUPED, hidden: 72, width: 48, shared: "plain", residual: true, gain: 0.5, strided: true },
  { ...GROUPED, hidden: 1160, width: 320, firstExpert: 5, routedCount: 2, residual: true, deadRows: 1 },
  { ...FEW, hidden: 128, width: 1224, routedCount: 0, shared: "gated", residual: true },
];

/** A back end's kernels differ by the rows in a step, and by the rows that an expert gets. */
const ROW_COUNTS = [1, 2, 7, 9, 40, 100, 250, 450];

function cases(): ExpertsCase[] {
  const small = FORMATS.flatMap((format, f) =>
    ROW_COUNTS.map((rows, r) => ({ rows, ...format, ...LAYERS[(f + r) % LAYERS.length] })),
  );
  const qwen = { ...ROUTERS["Qwen3-MoE"], hidden: 2048, width: 768, residual: true, routedCount: 24 };
  const next = { ...ROUTERS["Qwen3-Next"], hidden: 64, width: 64, shared: "gated", weights: "block" } as const;
  const deepSeek = {
    ...GROUPED,
    hidden: 7168,
    width: 2048,
    shared: "plain",
    weights: "block",
    routedCount: 4,
  } as const;
  return [
    ...small,
    ...[1, 4].map((rows) => ({ rows, ...qwen, weights: "block" as const })),
    ...(["block", "sparse", "fp4", "grouped"] as const).flatMap((weights) =>
      [200, 1100].map((rows) => ({ rows, ...qwen, weights, quantize: true, favoured: 1 })),
    ),
    { rows: 8, ...next, chosen: 16 },
    { rows: 300, ...next, quantize: true },
    { rows: 8, ...deepSeek },
    { rows: 600, ...deepSeek, quantize: true },
    { rows: 1100, ...LAYERS[0], weights: "bf16", favoured: 1 },
    { rows: 2, ...LAYERS[0], weights: "bf16", deadRows: 254 },
  ];
}

function needsOf(spec: ExpertsCase): Needs {
  const cpu = spec.input === "f32";
  return { cpu, cuda: !cpu && (spec.hidden >= 2048 || spec.rows > 100), fp8Activations: spec.quantize };
}

const prepare = rememberLast((spec: ExpertsCase) => {
  const data = expertsData(spec);
  return { data, expected: expertsReference(spec, data) };
});

/** In deviations. FP8 inputs leave each value so much room that a small fault shows only over many. */
function typicalError(rows: Float32Array[], expected: Expected[], residual?: HostTensor) {
  let [errors, allowed] = [0, 0];
  expected.forEach(({ values, tolerances = [] }, row) => {
    const left = residual && rowOf(residual, row);
    for (let column = 0; column < values.length; column++) {
      errors += (rows[row][column] + (left?.[column] ?? 0) - values[column]) ** 2;
      allowed += tolerances[column] ** 2;
    }
  });
  // Where the op holds none of the chosen experts, nothing is allowed.
  return errors === 0 ? 0 : DEVIATIONS * Math.sqrt(errors / allowed);
}

export function defineExpertsCases(define: DefineCase) {
  describe("experts", () => {
    for (const spec of cases()) {
      define(describeCase(spec), needsOf(spec), (bed, capture) => {
        const { data, expected } = prepare(spec);
        const op = placeExperts(bed, spec, data);
        bed.run([op], decodeStep(spec.rows), capture);
        expectRows(bed, op.output, spec.rows, (row) => expected[row]);
        if (!spec.quantize) return;
        // Rounding a residual would outweigh the products' errors.
        bed.run([{ ...op, residual: undefined }], decodeStep(spec.rows), capture);
        expect(typicalError(readRows(bed, op.output, spec.rows), expected, data.residual)).toBeLessThan(1.5);
      });
    }

    for (const [rows, quantize] of [[1], [5], [24], [24, true], [450, true]] as const) {
      const spec: ExpertsCase = { rows, ...FEW, hidden: 1024, width: 256, weights: "block", quantize };
      define(`waits for the op before it: ${describeCase(spec)}`, needsOf(spec), (bed, capture) => {
        const data = expertsData(spec);
        const first = placeExperts(bed, spec, data);
        const second = { ...first, input: first.output, output: first.input, routing: { ...first.routing, chosen: 3 } };
        const chain = [first, second, first, second, first];
        for (const op of chain) bed.run([op], decodeStep(rows), capture);
        const oneByOne = readRows(bed, first.output);
        expect(oneByOne[0].every(Number.isFinite)).toBe(true);
        bed.write(first.input, data.gateUp.data.input);
        bed.write(first.output);
        bed.run(chain, decodeStep(rows), capture);
        expectRows(bed, first.output, rows, (row) => ({ values: oneByOne[row] }));
      });
    }

    define("refuses operands that do not fit each other", { direct: true }, (bed) => {
      const spec: ExpertsCase = { rows: 2, ...LAYERS[2], weights: "block" };
      const op = placeExperts(bed, spec, expertsData(spec));
      const routed = (changes: object) => ({ routing: { ...op.routing, ...changes } });
      const faults: [Partial<ExpertsOp>, string][] = [
        [{ routedCount: 11 }, "gateUp has 1664 rows, expected 1536"],
        [{ firstExpert: 1 }, "12 experts from 1 are not among the routing's 12"],
        [{ logits: { ...op.logits, columns: 8 } }, "logits is 2 x 8, expected 2 x 12"],
        [{ down: { weight: op.down.weight } }, "scales go with"],
        [{ output: op.input }, "output overlaps input"],
        [routed({ chosen: 7 }), "a token must choose 1 to 6 experts"],
        [routed({ groups: { count: 5, kept: 2, rankBy: "best" } }), "12 experts cannot form 5 groups"],
      ];
      for (const [changes, message] of faults) {
        expect(() => bed.device.compile([{ ...op, ...changes }], { capture: false })).toThrow(message);
      }
    });
  });
}
