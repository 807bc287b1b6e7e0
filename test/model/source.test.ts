import { writeFileSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { Config } from "../../src/checkpoint/config.js";
import { UserError } from "../../src/errors.js";
import { readRope } from "../../src/layers/rope.js";
import { findInCatalogue, listCatalogue } from "../../src/model/catalogue.js";
import { readModelSource, withOverrides } from "../../src/model/source.js";
import { summarizeModel } from "../../src/model/summary.js";
import { compressedTensors, TEST_FORMATS } from "../support/checkpoint-formats.js";
import { TEST_ARCHITECTURES, type TestConfig } from "../support/checkpoints.js";
import { scratchFolders } from "../support/scratch-folders.js";

const newFolder = scratchFolders();
const llama = { model_type: "llama", vocab_size: 259, ...TEST_ARCHITECTURES.llama };
const summarize = (changes: object) => summarizeModel({ config: { ...llama, ...changes }, dummy: true });

function readText(text: string, folder = newFolder()) {
  writeFileSync(join(folder, "config.json"), text);
  return readModelSource({ folder, name: "test", dummy: false });
}

describe("config.json", () => {
  const clean = JSON.stringify(llama, null, 2);

  test("may have a byte order mark and Windows line ends", async () => {
    expect((await readText(`\uFEFF${clean.replaceAll("\n", "\r\n")}`)).config).toEqual(llama);
  });

  test("may hold Python's bare Infinity and NaN", async () => {
    const { config } = await readText('{"limit": [-Infinity, Infinity], "loss": NaN, "text": "NaN"}');
    expect(config).toEqual({ limit: [-Infinity, Infinity], loss: NaN, text: "NaN" });
  });

  test("is named when it is missing or malformed", async () => {
    await expect(readModelSource({ folder: newFolder(), name: "test", dummy: false })).rejects.toThrow(/config\.json/);
    await expect(readText('{"a": 1\n "b": 2}')).rejects.toThrow(/config\.json: .* at 2:2/);
    await expect(readText("[]")).rejects.toThrow(/config\.json must hold a JSON object/);
  });

  test("with any damage to its text gives a summary or a UserError", async () => {
    const folder = newFolder();
    const property = fc.asyncProperty(fc.nat(clean.length), fc.nat(12), fc.string({ maxLength: 4 }), (at, cut, text) =>
      readText(clean.slice(0, at) + text + clean.slice(at + cut), folder)
        .then(summarizeModel)
        .then(
          (summary) => void expect(summary.heads).toBeGreaterThan(0),
          (error) => void expect(error).toBeInstanceOf(UserError),
        ),
    );
    await fc.assert(property, { seed: 1, numRuns: 400 });
  });
});

describe("what is not supported is refused by name", () => {
  const fp8 = { quant_method: "fp8" };
  const channel = compressedTensors({ strategy: "channel" }, null);
  const quantized = (config: object) => ({ quantization_config: config });
  test.each([
    [{ model_type: "mamba" }, /model_type is "mamba", which is not supported \(supported: .*gpt2, .*qwen3.*\)/],
    [{ model_type: "constructor" }, /model_type is "constructor"/],
    [{ hidden_act: "mish" }, /hidden_act is "mish"/],
    [{ rope_scaling: { type: "longrope" } }, /rope_scaling\.type is "longrope"/],
    [{ rope_scaling: null, rope_parameters: { rope_type: "dynamic" } }, /rope_parameters\.rope_type is "dynamic"/],
    [{ partial_rotary_factor: 0.5 }, /partial_rotary_factor is 0\.5/],
    [{ hidden_size: undefined }, /hidden_size is missing/],
    [{ hidden_size: "256" }, /hidden_size must be a whole number .* but is "256"/],
    [{ hidden_size: 260 }, /hidden_size gives a width of 260/],
    [{ num_attention_heads: 6 }, /num_attention_heads gives a head size of 42\.6/],
    [{ num_key_value_heads: 3 }, /num_key_value_heads is 3, which does not divide 4 heads/],
    [{ rms_norm_eps: NaN }, /rms_norm_eps must be a finite number above zero, but is NaN/],
    [quantized({ quant_method: "awq" }), /quantization_config\.quant_method is "awq"/],
    [quantized({ ...fp8, activation_scheme: "mixed" }), /activation_scheme is "mixed"/],
    [quantized({ ...fp8, weight_block_size: [128] }), /weight_block_size must be two whole numbers/],
    [quantized({ ...channel, format: "pack-quantized" }), /format is "pack-quantized"/],
    [quantized({ ...channel, sparsity_config: { format: "sparse-bitmask" } }), /"sparse-bitmask"/],
    [quantized(compressedTensors({ strategy: "group" }, null)), /group_0\.weights\.group_size is missing/],
    [quantized(compressedTensors({ strategy: "channel", type: "int" }, null)), /weights\.type is "int"/],
  ])("$1", (changes, message) => {
    expect(() => summarize(changes)).toThrow(message);
    expect(() => summarize(changes)).toThrow(UserError);
  });
});

describe("the summary", () => {
  test.each([
    ["bf16", "unquantised"],
    ["static", "FP8 per tensor, static activation scales"],
    ["channel", "FP8 per channel, dynamic activation scales"],
    ["block", "FP8 in 128x128 blocks, dynamic activation scales"],
  ] as const)("names the %s format", (format, words) => {
    const summary = summarize({ quantization_config: TEST_FORMATS[format].quantizationConfig });
    expect(summary).toEqual({
      architecture: "llama",
      format: words,
      vocabularySize: 259,
      maxPositions: 1024,
      heads: 4,
    });
  });

  test("reads the format from compression_config where there is no quantization_config", () => {
    const older = { compression_config: TEST_FORMATS.channel.quantizationConfig };
    expect(summarize(older).format).toBe("FP8 per channel, dynamic activation scales");
    expect(summarize({ ...older, quantization_config: { quant_method: "fp8" } }).format).toMatch(/^FP8 per tensor/);
  });

  test.each([
    [{ type: "linear", factor: 2 }, 2048],
    [{ type: "yarn", factor: 4, original_max_position_embeddings: 768 }, 3072],
    [{ type: "yarn", factor: 4, original_max_position_embeddings: 256 }, 1024],
  ])("stretches the context by %j", (scaling, positions) => {
    expect(summarize({ rope_scaling: scaling }).maxPositions).toBe(positions);
  });
});

describe("a RoPE override", () => {
  const linear = { rope_type: "linear", factor: 4 };
  const version4 = { rope_theta: 100, rope_scaling: { rope_type: "linear", factor: 2 } };
  const version5 = { rope_parameters: { rope_type: "linear", factor: 2, rope_theta: 100 } };

  // The second of two pairs turns at 1 / (√theta · factor).
  test.each([
    [{ rope_theta: 400 }, 1 / 40],
    [{ rope_scaling: linear }, 1 / 40],
    [{ rope_parameters: linear }, 1 / 40],
    [{ rope_parameters: { ...linear, rope_theta: 400 } }, 1 / 80],
    [{ vocab_size: 9 }, 1 / 20],
  ])("of %j acts alike on both spellings", (overrides, frequency) => {
    for (const config of [version4, version5]) {
      expect(readRope(new Config(withOverrides(config, overrides)), 4, 64).frequencies[1]).toBeCloseTo(frequency, 7);
    }
  });
});

describe("the catalogue", () => {
  test("is found by name or hub id, and takes overrides", async () => {
    expect(
      ["Llama-3.1-8B", "qwen/qwen3-8b", "../package", "llama"].map((name) => findInCatalogue(name) !== undefined),
    ).toEqual([true, true, false, false]);
    const { config } = await readModelSource({ name: "qwen3-8b", dummy: true, overrides: { num_hidden_layers: 2 } });
    expect(config).toMatchObject({ hidden_size: 4096, num_hidden_layers: 2 });
  });

  test("overrides inside text_config leave the rest of it", async () => {
    const overrides = { text_config: { max_position_embeddings: 1_000_000 } };
    const source = await readModelSource({ name: "qwen3.5-9b", dummy: true, overrides });
    expect(summarizeModel(source)).toMatchObject({ maxPositions: 1_000_000, vocabularySize: 248_320 });
  });

  test.each(listCatalogue())("$name is served", ({ config }) => {
    const { vocab_size } = (config.text_config ?? config) as TestConfig;
    expect(summarizeModel({ config, dummy: true }).vocabularySize).toBe(vocab_size);
  });
});
