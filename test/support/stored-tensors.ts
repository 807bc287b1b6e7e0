/** Number formats and the safetensors container, written apart from src/ so that tests can check its readers. */

import { writeFile } from "node:fs/promises";

export type StoredType = "F32" | "F16" | "BF16" | "F8_E4M3";
/** These hold whole numbers: an E8M0 value is its code. */
type WholeType = "U8" | "F8_E8M0" | "I64";

/** The values are rounded to the type when they are written. */
export interface TestTensor {
  dtype: StoredType | WholeType;
  shape: number[];
  values: Float32Array;
}

const SMALL_FLOATS = {
  F16: { exponentBits: 5, mantissaBits: 10, largest: 65504 },
  BF16: { exponentBits: 8, mantissaBits: 7, largest: Infinity },
  F8_E4M3: { exponentBits: 4, mantissaBits: 3, largest: 448 },
};
const float = new Float32Array(1);
const floatBits = new Uint32Array(float.buffer);
const POWERS = Float64Array.from({ length: 400 }, (_, index) => 2 ** (index - 200));

/** Rounds to nearest even, and gives the stored codes with the values that they stand for. */
function narrow(values: Float32Array, dtype: keyof typeof SMALL_FLOATS) {
  const { exponentBits, mantissaBits, largest } = SMALL_FLOATS[dtype];
  const smallestExponent = 2 - 2 ** (exponentBits - 1);
  const codes = dtype === "F8_E4M3" ? new Uint8Array(values.length) : new Uint16Array(values.length);
  const rounded = new Float32Array(values.length);
  for (let index = 0; index < values.length; index++) {
    float[0] = Math.min(Math.abs(values[index]), largest);
    const exponent = Math.max((floatBits[0] >>> 23) - 127, smallestExponent);
    const spacing = POWERS[200 + exponent - mantissaBits];
    // Doubles from 2^52 on are whole numbers, so the sum rounds to even.
    const steps = float[0] / spacing + 2 ** 52 - 2 ** 52;
    const negative = values[index] < 0 ? 1 : 0;
    codes[index] =
      (negative << (exponentBits + mantissaBits)) + ((exponent - smallestExponent) << mantissaBits) + steps;
    rounded[index] = (1 - 2 * negative) * steps * spacing;
  }
  return { codes, rounded };
}

export function roundTo(dtype: StoredType, values: Float32Array) {
  return dtype === "F32" ? values : narrow(values, dtype).rounded;
}

export function scalar(value: number): TestTensor {
  return { dtype: "F32", shape: [], values: Float32Array.of(value) };
}

export function safetensorsBytes(header: unknown, ...data: Uint8Array[]) {
  const text = Buffer.from(JSON.stringify(header));
  const length = Buffer.alloc(8);
  length.writeBigUInt64LE(BigInt(text.length));
  return Buffer.concat([length, text, ...data]);
}

function elementsOf(dtype: TestTensor["dtype"], values: Float32Array) {
  if (dtype === "I64") return BigInt64Array.from(values, BigInt);
  if (dtype === "U8" || dtype === "F8_E8M0") return new Uint8Array(values);
  return dtype === "F32" ? values : narrow(values, dtype).codes;
}

export async function writeSafetensors(path: string, tensors: Iterable<[string, TestTensor]>) {
  const header: Record<string, unknown> = { __metadata__: { format: "pt" } };
  const data: Uint8Array[] = [];
  let offset = 0;
  for (const [name, { dtype, shape, values }] of tensors) {
    const stored = elementsOf(dtype, values);
    header[name] = { dtype, shape, data_offsets: [offset, offset + stored.byteLength] };
    data.push(new Uint8Array(stored.buffer, stored.byteOffset, stored.byteLength));
    offset += stored.byteLength;
  }
  await writeFile(path, safetensorsBytes(header, ...data));
}
