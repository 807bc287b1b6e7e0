/** Checkpoints whose logprobs transformers has computed: see test/model/transformers/make.py. */

import { readdir, readFile } from "node:fs/promises";
import { TEST_FORMATS, type TestFormat } from "./checkpoint-formats.js";
import { type TestConfig, writeCheckpointFiles } from "./checkpoints.js";
import type { TestTensor } from "./stored-tensors.js";

const FOLDER = new URL("../model/transformers/", import.meta.url);

export const FIXTURES = (await readdir(FOLDER)).flatMap((name) => name.match(/^\w+(?=\.json$)/) ?? []);

export type FixtureTensors = Record<string, [mean: number, step: number, quantised: number, ...shape: number[]]>;

interface Fixture {
  config: TestConfig;
  tensors: FixtureTensors;
  tokens: number[];
  /** Of each token after the first. */
  logprobs: number[];
}

function valuesOf(seed: number, [mean, step, quantised, ...shape]: FixtureTensors[string]) {
  const values = new Float32Array(shape.reduce((a, b) => a * b));
  for (let index = 0; index < values.length; index++) {
    let x = Math.imul(index + Math.imul(seed, 0x3c6ef35f), 0x9e3779b1);
    x = Math.imul(x ^ (x >>> 15), 0x2c1b3c6d);
    const doubled = quantised && (((index / shape[1]) >> 7) + ((index % shape[1]) >> 7)) % 2;
    values[index] = mean + step * (doubled ? 2 : 1) * ((((x ^ (x >>> 13)) >>> 0) % 15) - 7);
  }
  return values;
}

export function tensorsOf(table: FixtureTensors, format: TestFormat, firstSeed = 0) {
  const tensors = new Map<string, TestTensor>();
  for (const [seed, [name, spec]] of Object.entries(table).entries()) {
    const [, , quantised, ...shape] = spec;
    const tensor: TestTensor = { dtype: "BF16", shape, values: valuesOf(firstSeed + seed, spec) };
    if (!quantised) tensors.set(name, tensor);
    for (const [suffix, part] of Object.entries(quantised ? TEST_FORMATS[format].encode(tensor, false).stored : {})) {
      tensors.set(name.replace(/weight$/, suffix), part);
    }
  }
  return tensors;
}

/** The weights are exact in BF16 and in FP8, so the logprobs hold for those formats alike. */
export async function writeFixture(
  folder: string,
  family: string,
  formatName: TestFormat,
  edit?: (tensors: Map<string, TestTensor>, config: TestConfig) => void,
) {
  const file = new URL(`${family}.json`, FOLDER);
  const { tokens, logprobs, ...fixture }: Fixture = JSON.parse(await readFile(file, "utf8"));
  const format = TEST_FORMATS[formatName];
  const tensors = tensorsOf(fixture.tensors, formatName);
  const config = { ...fixture.config, quantization_config: format.quantizationConfig };
  edit?.(tensors, config);
  await writeCheckpointFiles(folder, config, tensors);
  return { folder, config, tokens, logprobs };
}
