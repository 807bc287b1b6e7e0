import { afterAll, expect, test } from "vitest";
import { Testbed, wholePack } from "../../src/bench/kernels/testbed.js";
import { loadAddon } from "../../src/program/addon.js";
import type { Op } from "../../src/program/ops.js";
import { LIMITS } from "./ops/targets.js";

const device = new (loadAddon().Device)({ kind: "cpu", limits: LIMITS });
afterAll(() => device.close());
const bed = new Testbed(device);

const [fp4, sparse, dense] = (["fp4", "sparseF8", "f8"] as const).map((dtype) => bed.emptyMatrix(dtype, 16, 256));
const faults = bed.reserve("i32", 1, 1);
const packFp4 = { ...wholePack(bed.reserve("u8", 16, 128), fp4, bed.reserve("u8", 16, 16)), faults };
const packSparse = { ...wholePack(bed.reserve("f8", 16, 256), sparse), faults };
const vectors = { granularity: "vector", values: bed.reserve("f32", 1, 32) } as const;
const linear = {
  ...({ op: "linear", extent: "tokens", gated: false, gain: 1 } as const),
  input: bed.reserve("bf16", 2, 256),
  weight: dense,
  scales: vectors,
  output: bed.reserve("bf16", 2, 16),
};
const quantize = {
  op: "quantizeVectors",
  values: bed.reserve("f16", 2, 130),
  codes: bed.reserve("f8", 2, 130),
  scales: bed.reserve("f32", 2, 2),
} as const;

const compile = (op: object) => device.compile([op as Op], { capture: false });

test("the ops that the cases below spoil are valid", () => {
  for (const op of [packFp4, packSparse, linear, quantize]) expect(compile(op)).toBeTypeOf("number");
});

test.each<[string, object]>([
  ["group scales need a companion", { ...packFp4, companion: undefined }],
  ["companion is 16 x 8, expected 16 x 16", { ...packFp4, companion: bed.reserve("u8", 16, 8) }],
  ["groups must stay whole", { ...packFp4, column: 8, columnCount: 16 }],
  ["multiples of 8 columns", { ...packSparse, columnCount: 12 }],
  ["cannot be transposed", { ...packSparse, transposed: true }],
  ["faults go with compressed types", { ...packSparse, faults: undefined }],
  ["source cannot be bf16", { ...packSparse, source: bed.reserve("bf16", 16, 256) }],
  [
    "only a compressed type has a companion",
    { ...packSparse, matrix: dense, faults: undefined, companion: packFp4.companion },
  ],
  ["a type that only matrices have", { ...packFp4, source: { ...packFp4.source, dtype: "fp4" } }],
  ["takes only row scales", { ...linear, weight: sparse }],
  ["scales go with f8 weights and compressed ones", { ...linear, weight: fp4, scales: undefined }],
  ["scales is 16 x 2, expected 1 x 32", { ...linear, scales: { ...vectors, values: bed.reserve("f32", 16, 2, -1) } }],
  ["scales is 2 x 1, expected 2 x 2", { ...quantize, scales: bed.reserve("f32", 2, 1) }],
  ["codes is 2 x 128, expected 2 x 130", { ...quantize, op: "dequantizeVectors", codes: bed.reserve("f8", 2, 128) }],
])("the addon refuses: %s", (message, op) => {
  expect(() => compile(op)).toThrow(message);
});
