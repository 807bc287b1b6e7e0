import { readdirSync } from "node:fs";
import { expect, test } from "vitest";
import { openCheckpoint } from "../../src/checkpoint/folder.js";
import { readFloats, widen } from "../../src/checkpoint/stored-tensor.js";
import { CheckpointWriter } from "../../src/checkpoint/writer.js";
import { TILES } from "../../src/quant/scales.js";
import { withDeclaration } from "../../src/quantize/declaration.js";
import { pruneTwoOfFour, roundToFp8, roundToNvfp4 } from "../../src/quantize/rounding.js";
import { scratchFolders } from "../support/scratch-folders.js";
import { roundTo } from "../support/stored-tensors.js";

const newFolder = scratchFolders();

test("every BF16 value up to 448 rounds to the nearest FP8, ties to even", () => {
  const all = new Float32Array(new Uint32Array(2 ** 16).map((_, code) => code << 16).buffer);
  const values = all.filter((value) => Math.abs(value) <= 448 && value !== 0);
  const { codes, scales } = roundToFp8(values, values.length, TILES.channel);
  expect([...scales]).toEqual([1]);
  expect(widen("F8_E4M3", codes)).toEqual(roundTo("F8_E4M3", values));
});

test("FP4 rounds ties to the even code, and a group of zeros keeps a scale above zero", () => {
  const values = new Float32Array(32);
  values.set([6, 0.25, 0.26, 0.75, 0.74, 1.25, 1.26, 1.75, 2.5, 2.51, 3.5, 3.49, 5, 5.01, -0.5, -6]);
  const { codes, scales } = roundToNvfp4(values, 1);
  const nibbles = [...codes].flatMap((byte) => [byte & 15, byte >> 4]);
  expect(nibbles).toEqual([7, 0, 1, 2, 1, 2, 3, 4, 4, 5, 6, 5, 6, 7, 9, 15, ...new Array(16).fill(0)]);
  expect([...scales]).toEqual([0x38, 1]);
});

test("pruning keeps two of four, also among equals, and weighs columns by their inputs", () => {
  const pruned = (importance?: Float32Array) => {
    const values = Float32Array.of(1, -4, 3, 2, 5, 5, 5, 5, 7);
    pruneTwoOfFour(values, 9, importance);
    return [...values];
  };
  expect(pruned()).toEqual([0, -4, 3, 0, 5, 5, 0, 0, 7]);
  expect(pruned(Float32Array.of(9, 1, 1, 1, 1, 1, 2, 2, 1))).toEqual([1, -4, 0, 0, 0, 0, 5, 5, 7]);
});

test("a config keeps its own spelling of numbers", () => {
  const text = withDeclaration('{\r\n  "factor": 1.0,\r\n  "rope": {"theta": 1e4}\r\n}\r\n', { quant_method: "fp8" });
  expect(text).toContain('"factor": 1.0,\n');
  expect(JSON.parse(text)).toEqual({ factor: 1, rope: { theta: 1e4 }, quantization_config: { quant_method: "fp8" } });
});

test("tensors that outgrow a file go into several, aligned, with an index", async () => {
  const folder = newFolder();
  const floats = (name: string, count: number) => ({ name, dtype: "F32", shape: [count], bytes: 4 * count });
  const writer = new CheckpointWriter();
  await writer.create(folder, [{ name: "odd", dtype: "U8", shape: [3], bytes: 3 }, floats("a", 2), floats("b", 5)], 16);
  await writer.write("b", 8, Float32Array.of(3, 4, 5));
  await writer.write("b", 0, Float32Array.of(1, 2));
  await writer.write("a", 0, Float32Array.of(8, 9));
  await writer.write("odd", 0, Uint8Array.of(1, 2, 3));
  await writer.close();
  expect(readdirSync(folder)).toEqual([
    "model-00001-of-00002.safetensors",
    "model-00002-of-00002.safetensors",
    "model.safetensors.index.json",
  ]);
  const checkpoint = await openCheckpoint(folder);
  const [a, b] = ["a", "b"].map((name) => checkpoint.take(name, ["F32"]));
  expect([...readFloats(a), ...readFloats(b), a.position % 4]).toEqual([8, 9, 1, 2, 3, 4, 5, 0]);
  checkpoint.close();
});
