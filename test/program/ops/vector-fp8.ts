import { describe, expect } from "vitest";
import { type HostTensor, hash, hostTensor, randomRows } from "../../../src/bench/kernels/random.js";
import type { Testbed } from "../../../src/bench/kernels/testbed.js";
import { DTYPE_BYTES, type Tensor } from "../../../src/program/ops.js";
import { readRowBytes } from "./compare.js";
import { valuesOf } from "./numbers.js";
import { type DefineCase, describeCase } from "./targets.js";

type Wide = "f32" | "f16" | "bf16";

const FORMATS = {
  f8: { exponentBits: 4, mantissaBits: 3 },
  f16: { exponentBits: 5, mantissaBits: 10 },
  bf16: { exponentBits: 8, mantissaBits: 7 },
  f32: { exponentBits: 8, mantissaBits: 23 },
};
const WORDS = { 1: Uint8Array, 2: Uint16Array, 4: Uint32Array };

function wordsOf(dtype: keyof typeof FORMATS) {
  return WORDS[DTYPE_BYTES[dtype] as keyof typeof WORDS];
}

/** The code nearest to a value, worked out in doubles. NaN is all ones but the sign; f8 stops at 448. */
function codeOf(dtype: keyof typeof FORMATS, value: number) {
  const { exponentBits, mantissaBits } = FORMATS[dtype];
  const signBit = 2 ** (exponentBits + mantissaBits);
  if (Number.isNaN(value)) return signBit - 1;
  const least = 2 - 2 ** (exponentBits - 1);
  const magnitude = Math.min(Math.abs(value), dtype === "f8" ? 448 : 2 ** (2 - least));
  const exponent = Math.max(Math.floor(Math.log2(magnitude)), least);
  const steps = magnitude / 2 ** (exponent - mantissaBits) + 2 ** 52 - 2 ** 52;
  return (value < 0 || Object.is(value, -0) ? signBit : 0) + (exponent - least) * 2 ** mantissaBits + steps;
}

function encode(dtype: keyof typeof FORMATS, rows: number, values: ArrayLike<number>): HostTensor {
  const words = new (wordsOf(dtype))(Array.from(values, (value) => codeOf(dtype, value)));
  return { dtype, rows, columns: values.length / rows, bytes: new Uint8Array(words.buffer) };
}

function expectBits(bed: Testbed, tensor: Tensor, expected: HostTensor, label: string) {
  const Words = wordsOf(expected.dtype as Wide);
  const got = new Words(new Uint8Array(Buffer.concat(readRowBytes(bed, tensor))).buffer);
  const want = new Words(expected.bytes.slice().buffer);
  const at = got.findIndex((word, index) => word !== want[index]);
  if (at < 0) return;
  const place = `row ${Math.floor(at / tensor.columns)}, column ${at % tensor.columns}`;
  expect.fail(`${label}: ${place} is 0x${got[at].toString(16)}, want 0x${want[at].toString(16)}`);
}

function vectorOf(index: number, columns: number) {
  return Math.floor(index / columns) * Math.ceil(columns / 128) + ((index % columns) >> 7);
}

/** `numbers` is what `host` holds. Returns the codes and scales that the op was held to. */
function checkQuantize(bed: Testbed, host: HostTensor, gap: number, numbers: ArrayLike<number> = valuesOf(host)) {
  const { rows, columns } = host;
  const largest = new Float32Array(rows * Math.ceil(columns / 128));
  for (let index = 0; index < numbers.length; index++) {
    const vector = vectorOf(index, columns);
    if (Math.abs(numbers[index]) > largest[vector]) largest[vector] = Math.abs(numbers[index]);
  }
  const factors = largest.map((value) => Math.max(value / 448, 1e-12));
  const quotients = Float32Array.from(numbers, (value, index) => value / factors[vectorOf(index, columns)]);
  const expected = encode("f8", rows, quotients);
  const codes = bed.poisoned("f8", rows, columns, gap);
  const scales = bed.poisoned("f32", rows, factors.length / rows, gap || -1);
  bed.run([{ op: "quantizeVectors", values: bed.tensor(host, rows, gap), codes, scales }]);
  expectBits(bed, scales, hostTensor("f32", rows, factors), "scales");
  expectBits(bed, codes, expected, "codes");
  return { codes: expected, factors };
}

function checkDequantize(bed: Testbed, dtype: Wide, host: HostTensor, factors: Float32Array, gap: number) {
  const { rows, columns } = host;
  const products = valuesOf(host).map((code, index) => code * factors[vectorOf(index, columns)]);
  const values = bed.poisoned(dtype, rows, columns, gap);
  const scales = bed.tensor(hostTensor("f32", rows, factors), rows, gap || -1);
  bed.run([{ op: "dequantizeVectors", values, codes: bed.tensor(host, rows, gap), scales }]);
  expectBits(bed, values, encode(dtype, rows, products), "values");
}

const SPREADS = [1, 300, 0, 3e-5, 0.1].map((deviation) => ({ mean: 0, deviation }));
const SHAPES = [
  { rows: 1, columns: 1, gap: 0 },
  { rows: 3, columns: 128, gap: 0 },
  { rows: 7, columns: 333, gap: 0 },
  { rows: 11, columns: 576, gap: 24 },
  { rows: 1, columns: 20_001, gap: 0 },
  { rows: 37, columns: 512, gap: 0 },
];
const ALL_CODES: HostTensor = { dtype: "f8", rows: 1, columns: 256, bytes: new Uint8Array(256).map((_, code) => code) };
const MAGNITUDES = [...valuesOf(ALL_CODES).subarray(0, 127)];

/** One vector each. Those that hold 448 have a scale of exactly 1. */
const SPECIAL_VECTORS: Record<string, (dtype: Wide) => number[]> = {
  "every positive code": () => MAGNITUDES,
  "every negative code": () => MAGNITUDES.map((value) => -value),
  "ties between codes": () => MAGNITUDES.map((value, code) => (value + MAGNITUDES[Math.min(code + 1, 126)]) / 2),
  zeros: () => [0, -0],
  subnormals: (dtype) => [1, -2, 100].map((steps) => steps * (dtype === "f16" ? 2 ** -24 : 2 ** -133)),
  NaN: () => [Number.NaN, 3, -7],
  "only NaN": () => new Array(128).fill(Number.NaN),
  infinity: () => [Infinity, -Infinity, 3, -3],
  "the largest values": (dtype) => [1, -1, 0.25].map((share) => share * (dtype === "f16" ? 65504 : 255 * 2 ** 120)),
};

/** Expected bits come from a reference in doubles, so back ends that pass agree with each other in every bit. */
export function defineVectorCases(define: DefineCase) {
  describe("vector FP8", () => {
    for (const dtype of ["f32", "f16", "bf16"] as const) {
      const checkBoth = (bed: Testbed, host: HostTensor, gap: number, numbers?: number[]) => {
        const { codes, factors } = checkQuantize(bed, host, gap, numbers);
        checkDequantize(bed, dtype, codes, factors, gap);
      };
      for (const { rows, columns, gap } of SHAPES) {
        define(describeCase({ dtype, rows, columns, gap }), { direct: true }, (bed) => {
          checkBoth(bed, randomRows(dtype, rows, columns, hash, SPREADS), gap);
        });
      }
      for (const [name, make] of Object.entries(SPECIAL_VECTORS)) {
        define(`${name} in ${dtype}`, { direct: true }, (bed) => {
          checkBoth(bed, encode(dtype, 1, make(dtype)), 0, make(dtype));
        });
      }
      define(`all 256 codes to ${dtype}, under small and large scales`, { direct: true }, (bed) => {
        for (const scale of [1, 1e-12, 3e-7, 0.0371, 999, 3e37]) {
          checkDequantize(bed, dtype, ALL_CODES, Float32Array.of(scale, scale), 0);
        }
      });
    }
  });
}
