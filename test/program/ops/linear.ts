import { describe, expect } from "vitest";
import { type LinearCase, linearData, linearStep, placeLinear } from "../../../src/bench/kernels/linear-case.js";
import { hash, hostTensor } from "../../../src/bench/kernels/random.js";
import { decodeStep } from "../../../src/program/build-step.js";
import type { LinearOp } from "../../../src/program/ops.js";
import { expectRows, readRows } from "./compare.js";
import { linearReference, weightRow } from "./linear-reference.js";
import { valuesOf } from "./numbers.js";
import { type DefineCase, describeCase, type Needs, rememberLast } from "./targets.js";

type Format = Pick<LinearCase, "weights" | "quantize" | "input">;

/** One or more in each range for which a back end has a kernel of its own. */
const ROW_COUNTS = [1, 3, 8, 9, 24, 50, 100, 200, 300, 1100];

const FORMATS: Format[] = [
  { weights: "bf16" },
  { weights: "row" },
  { weights: "block" },
  { weights: "row", quantize: "static" },
  { weights: "row", quantize: "static", input: "f8" },
  { weights: "row", quantize: "token" },
  { weights: "block", quantize: "token" },
  { weights: "vector" },
  { weights: "sparse" },
  { weights: "fp4" },
  { weights: "vector", quantize: "token" },
  { weights: "vector", quantize: "vector" },
  { weights: "block", quantize: "vector" },
  { weights: "sparse", quantize: "token" },
  { weights: "sparse", quantize: "static" },
  { weights: "sparse", quantize: "static", input: "f8" },
  { weights: "fp4", quantize: "token" },
  { weights: "grouped" },
  { weights: "grouped", quantize: "token" },
  { weights: "grouped", quantize: "static", input: "f8" },
];
const CPU_FORMATS: Format[] = [
  ...(["f32", "f16", "bf16", "row", "block", "vector", "sparse", "fp4", "grouped"] as const).map((weights) => ({
    weights,
    input: "f32" as const,
  })),
  { weights: "f16" },
  { weights: "f32" },
];

const FUSIONS: Partial<LinearCase>[] = [
  {},
  { norm: "rms", bias: true, strided: true },
  { residual: true, bias: true, gain: 0.22, deadRows: 5 },
  { norm: "rms", gated: true, activation: "silu", deadRows: 1 },
  { norm: "layer", bias: true, activation: "geluTanh" },
  { norm: "rms", output: "f32", gain: 0.125, extent: "outputs", deadRows: 3 },
  { residual: true, strided: true },
  { gated: true, activation: "gelu", bias: true, residual: true, strided: true },
  { norm: "layer", activation: "relu", output: "f32", strided: true },
  { norm: "rms", gated: true, activation: "silu", output: "f8", strided: true },
  { bias: true, activation: "geluTanh", output: "f8", deadRows: 2 },
];

const SMALL_SHAPES = [
  [16, 72],
  [208, 328],
  [576, 704],
  [1408, 576],
  [48, 8],
  [256, 1024],
  [80, 4104],
];
/** Few weight rows with a long k are split along k, and large weights are shared between blocks. */
const LARGE_SHAPES = [
  [4096, 14336],
  [8192, 4096],
  [1024, 3072],
  [2112, 7168],
  [17408, 512],
];

/** Drops what a format rules out. Only a linear that quantises its input is asked for f8. */
function combine(rows: number, [n, k]: number[], format: Format, fusion: Partial<LinearCase>): LinearCase {
  const spec = { rows, n, k, ...format, ...fusion };
  if (format.input === "f8") spec.norm = undefined;
  if (spec.output === "f8" && !format.quantize) spec.output = undefined;
  return spec;
}

/** Every format meets every row count and every fusion, on shapes that take turns. */
function cases(): LinearCase[] {
  const all: LinearCase[] = [];
  const pick = <T>(list: T[], salt: number) => list[hash(all.length, salt) % list.length];
  for (const [f, format] of [...FORMATS, ...CPU_FORMATS].entries()) {
    for (const [index, fusion] of FUSIONS.entries()) {
      all.push(combine(pick([1, 2, 4, 5, 6, 7, 16], 0), pick(SMALL_SHAPES, 1), format, fusion));
      const rows = ROW_COUNTS[(index + f) % ROW_COUNTS.length];
      all.push(combine(rows, pick(SMALL_SHAPES, 2), format, fusion));
    }
  }
  for (const [f, format] of FORMATS.entries()) {
    for (const [r, rows] of ROW_COUNTS.entries()) {
      all.push(combine(rows, SMALL_SHAPES[1 + ((f + r) % 3)], format, pick(FUSIONS, 3)));
      all.push(combine(rows, LARGE_SHAPES[(f + r) % LARGE_SHAPES.length], format, pick(FUSIONS, 4)));
    }
  }
  all.push({ rows: 3, n: 208, k: 328, weights: "row", deadRows: 61 });
  all.push({ rows: 33, n: 576, k: 704, weights: "block", norm: "rms", residual: true, deadRows: 223 });
  // A norm over several windows of inputs and batches of row tiles, with the shortest ring and with a ragged k.
  all.push({ rows: 8, n: 8192, k: 8192, weights: "block", norm: "layer", bias: true });
  all.push({ rows: 2, n: 6400, k: 6152, weights: "row", norm: "layer", residual: true });
  all.push({ rows: 3, n: 14848, k: 3080, weights: "bf16", norm: "rms", gated: true, activation: "silu" });
  all.push({ rows: 7, n: 128, k: 14336, weights: "row", norm: "rms", residual: true });
  all.push({ rows: 8, n: 208, k: 328, weights: "row", gated: true, activation: "silu", output: "f8" });
  all.push({ rows: 50, n: 208, k: 328, weights: "row", quantize: "token", limit: 2.5 });
  all.push({ rows: 5, n: 128256, k: 256, weights: "bf16", norm: "rms", output: "f32", extent: "outputs" });
  return [...new Map(all.map((spec) => [describeCase(spec), spec])).values()];
}

function needsOf(spec: LinearCase): Needs {
  const cpu = spec.input === "f32" || spec.weights === "f16" || spec.weights === "f32";
  const large = spec.n * spec.k * Math.max(spec.rows, 40) > 3e8;
  return { cpu, cuda: large && !cpu, fp8Activations: spec.quantize !== undefined || spec.output === "f8" };
}

const prepare = rememberLast((spec: LinearCase) => {
  const data = linearData(spec);
  return { data, step: linearStep(spec), expectedOf: linearReference(spec, data) };
});

/** A case whose numbers are chosen so that its outputs are exact. The scales are all 1. */
function defineExact(
  define: DefineCase,
  name: string,
  spec: LinearCase,
  inputAt: (row: number, column: number) => number,
  change: (data: ReturnType<typeof linearData>) => (row: number) => ArrayLike<number>,
) {
  define(`${name}: ${describeCase(spec)}`, needsOf(spec), (bed, capture) => {
    const data = linearData(spec);
    const inputs = new Float32Array(spec.rows * spec.k).map((_, i) => inputAt(Math.floor(i / spec.k), i % spec.k));
    data.input = hostTensor(data.input.dtype, spec.rows, inputs);
    if (data.scales) valuesOf(data.scales).fill(1);
    const expectedOf = change(data);
    const op = placeLinear(bed, spec, data);
    if (op.quantize?.granularity === "static") op.quantize.scale = 1;
    bed.run([op], linearStep(spec), capture);
    expectRows(bed, op.output, spec.rows, (row) => ({ values: expectedOf(row) }));
  });
}

export function defineLinearCases(define: DefineCase) {
  describe("linear", () => {
    for (const spec of cases()) {
      define(describeCase(spec), needsOf(spec), (bed, capture) => {
        const { data, step, expectedOf } = prepare(spec);
        const op = placeLinear(bed, spec, data);
        bed.run([op], step, capture);
        expectRows(bed, op.output, spec.rows, expectedOf, { scale: op.outputScale });
      });
    }

    // The product is 256 + 1, which bf16 would round to 256. The bias is -256.
    for (const format of [...FORMATS.slice(0, 4), { weights: "sparse" } as const]) {
      for (const rows of [1, 24, 300]) {
        const spec = { rows, n: 32, k: 2048, ...format, bias: true };
        const inputAt = (_: number, column: number) => (column === 0 ? 256 : Number(column === spec.k - 1));
        defineExact(define, "adds the bias in FP32, before rounding", spec, inputAt, (data) => {
          data.band = hostTensor(
            data.band.dtype,
            spec.n,
            new Float32Array(spec.n * spec.k).map((_, i) => Number(i % 4 === 0 || i % 4 === 3)),
          );
          data.bias = hostTensor("f32", 1, new Float32Array(spec.n).fill(-256));
          return () => new Float32Array(spec.n).fill(1);
        });
      }
    }

    for (const format of [...FORMATS.slice(1, 4), { weights: "row", input: "f32" } as const]) {
      for (const rows of [4, 40]) {
        const spec = { rows, n: 256, k: 40, ...format };
        defineExact(
          define,
          "reads every f8 code",
          spec,
          (row, column) => Number(row === column),
          ({ band }) => {
            const codeAt = (n: number, column: number) => ((n + column) % 128 === 127 ? 0 : (n + column) % 256);
            band.bytes.set(band.bytes.map((_, i) => codeAt(Math.floor(i / spec.k), i % spec.k)));
            const weights = valuesOf(band);
            return (row) => weights.filter((_, i) => i % spec.k === row);
          },
        );
      }
    }

    for (const format of FORMATS.filter(({ weights }) => weights === "fp4")) {
      for (const rows of [4, 40]) {
        const spec = { rows, n: 256, k: 40, ...format };
        // 448 is exact under a token's scale.
        const inputAt = (row: number, column: number) => 448 * Number(row === column);
        defineExact(define, "reads every FP4 code with every scale", { ...spec, output: "f32" }, inputAt, (data) => {
          const scales = data.groupScales?.bytes ?? new Uint8Array();
          scales.set(scales.map((_, i) => Math.floor(i / 6) % 127));
          data.band.bytes.set(data.band.bytes.map((_, i) => 0x10 + 0x22 * ((i + Math.floor(i / 20)) % 8)));
          const weights = Array.from({ length: spec.n }, (_, n) => weightRow(spec, data, n));
          return (row) => weights.map((values) => 448 * values[row]);
        });
      }
    }

    for (const [rows, format] of [1, 8, 50, 300].flatMap((rows) =>
      [1, 5, 6, 8, 9, 13, 16, 18].map((f) => [rows, FORMATS[f]] as const),
    )) {
      const spec: LinearCase = { rows, n: 1024, k: 1024, ...format, norm: "rms" };
      define(`waits for the op before it: ${describeCase(spec)}`, needsOf(spec), (bed, capture) => {
        const data = linearData(spec);
        const first = placeLinear(bed, spec, data);
        const second = { ...first, input: first.output, output: first.input };
        const chain: LinearOp[] = [first, second, first, second, first];
        for (const op of chain) bed.run([op], decodeStep(rows), capture);
        const oneByOne = readRows(bed, first.output);
        expect(oneByOne[0].every(Number.isFinite)).toBe(true);
        bed.write(first.input, data.input);
        bed.write(first.output);
        bed.run(chain, decodeStep(rows), capture);
        expectRows(bed, first.output, rows, (row) => ({ values: oneByOne[row] }));
      });
    }
  });
}
