import { existsSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test, vi } from "vitest";
import { quantizeTiles, TEST_FORMATS } from "../support/checkpoint-formats.js";
import {
  randomTokens,
  type TestCheckpoint,
  type TestCheckpointOptions,
  writeTestCheckpoint,
} from "../support/checkpoints.js";
import { modelRanks } from "../support/model-ranks.js";
import { largestError, referenceLogprobs } from "../support/reference-model.js";
import { scratchFolders } from "../support/scratch-folders.js";
import { quantize, startQuantize } from "./support.js";

const newFolder = scratchFolders();
const score = modelRanks(2);
const TOKENS = randomTokens(12, 1);
const LAYER = "model.layers.0";
const SMALL = { hidden_size: 160, head_dim: 24, intermediate_size: 288, num_hidden_layers: 1, n_embd: 160, n_layer: 1 };

function write(options: Partial<TestCheckpointOptions> = {}) {
  const { n_embd, n_layer, ...dense } = SMALL;
  const config = { ...(options.architecture === "gpt2" ? { n_embd, n_layer } : dense), ...options.config };
  return writeTestCheckpoint(newFolder(), { architecture: "llama", format: "bf16", ...options, config });
}

function textFile(name: string, content: string | Uint8Array) {
  const path = join(newFolder(), name);
  writeFileSync(path, content);
  return path;
}

function matrixOf({ exact }: TestCheckpoint, name: string) {
  const { shape = [], values = [] } = exact.get(name) ?? {};
  return { dtype: "F32" as const, shape, values: new Float32Array(values) };
}

/** What the checkpoint stands for once the tests' own encoder has rounded its linears. */
function roundedInTiles(checkpoint: TestCheckpoint, tile: number[]) {
  const exact = new Map(checkpoint.exact);
  for (const [name, { shape }] of checkpoint.exact) {
    if (shape.length !== 2 || !/\.\d+\./.test(name)) continue;
    const stored = checkpoint.config.model_type === "gpt2" ? tile.toReversed() : tile;
    const edges = stored.map((edge, axis) => Math.min(edge, shape[axis]));
    exact.set(name, { shape, values: quantizeTiles(matrixOf(checkpoint, name), edges).exact });
  }
  return { ...checkpoint, exact };
}

const largestOf = (values: Iterable<number>) => [...values].reduce((most, value) => Math.max(most, Math.abs(value)), 0);

describe.each(["llama", "gpt2"] as const)("%s", (architecture) => {
  test.each([
    ["fp8-channel", [1, Infinity]],
    ["fp8-block", [128, 128]],
    ["fp8-vector", [1, 128]],
  ])("in %s is served as float64 says", async (format, tile) => {
    const checkpoint = await write({ architecture, files: 2 });
    const { source } = await quantize(checkpoint.folder, newFolder(), ["--format", format]);
    const [logprobs] = await score(source, TOKENS, 2);
    expect(largestError(logprobs, referenceLogprobs(roundedInTiles(checkpoint, tile), TOKENS))).toBeLessThan(2e-4);
  });
});

test.each([
  ["fp8-tensor", "tensor", "weight_scale"],
  ["nvfp4", "compressedNvfp4", "weight_global_scale"],
] as const)(
  "in %s, modules that run as one matrix share a scale, over several bands",
  async (format, fixture, scale) => {
    const [rows, columns] = [2112, 1024];
    const config = { hidden_size: columns, head_dim: 8, intermediate_size: rows, vocab_size: 16 };
    const checkpoint = await write({ architecture: "mistral", config });
    const { weightsOf, scalarOf } = await quantize(checkpoint.folder, newFolder(), ["--format", format]);
    const scaleOf = (module: string) => scalarOf(`${LAYER}.${module}_proj.${scale}`);
    expect([scaleOf("self_attn.k"), scaleOf("self_attn.v")]).toEqual([scaleOf("self_attn.q"), scaleOf("self_attn.q")]);
    expect(scaleOf("self_attn.o")).not.toBe(scaleOf("self_attn.q"));

    const both = new Float32Array(2 * rows * columns);
    for (const [index, part] of ["gate", "up"].entries())
      both.set(matrixOf(checkpoint, `${LAYER}.mlp.${part}_proj.weight`).values, index * rows * columns);
    const { exact } = TEST_FORMATS[fixture].encode({ dtype: "F32", shape: [2 * rows, columns], values: both }, false);
    const written = await weightsOf(`${LAYER}.mlp.up_proj`, { rows, columns });
    // The encoders may settle a tie differently, which leaves the error the same.
    const errorGaps = written.map((value, i) => {
      const at = rows * columns + i;
      return Math.abs(value - both[at]) - Math.abs(exact[at] - both[at]);
    });
    expect(errorGaps.filter((gap) => Math.abs(gap) > 1e-7)).toHaveLength(0);
  },
);

test("--sparse keeps the larger two of every four weights, and says so in the config", async () => {
  const checkpoint = await write();
  const { source, weightsOf } = await quantize(checkpoint.folder, newFolder(), [
    "--format",
    "fp8-channel",
    "--sparse",
    "2:4",
  ]);
  const name = `${LAYER}.mlp.down_proj`;
  const { exact } = TEST_FORMATS.sparseDense.encode(matrixOf(checkpoint, `${name}.weight`));
  const written = await weightsOf(name, { rows: 160, columns: 288 });
  expect([...written].map((value) => value === 0)).toEqual([...exact].map((value) => value === 0));
  expect(source.config.quantization_config).toMatchObject({ sparsity_config: { sparsity_structure: "2:4" } });
  expect((await score(source, TOKENS, 2))[0].every(Number.isFinite)).toBe(true);
});

test("what is not a linear is copied, and a width that FP4 cannot take is left alone", async () => {
  const checkpoint = await write({ config: { intermediate_size: 200 } });
  writeFileSync(join(checkpoint.folder, "LICENSE"), "terms");
  writeFileSync(join(checkpoint.folder, "pytorch_model.bin"), "old weights");
  const { folder, source, tensors, log } = await quantize(checkpoint.folder, newFolder(), ["--format", "nvfp4"]);
  expect(readdirSync(folder).sort()).toEqual([
    "LICENSE",
    "config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
  ]);
  for (const name of ["lm_head.weight", `${LAYER}.mlp.down_proj.weight`, `${LAYER}.mlp.up_proj.bias`]) {
    expect(tensors.get(name)).toMatchObject({ ...matrixOf(checkpoint, name), dtype: "BF16" });
  }
  expect(log).toContain("needs a multiple of 16 columns");
  expect(source.config.quantization_config).toMatchObject({
    ignore: expect.arrayContaining([`${LAYER}.mlp.down_proj`]),
  });
});

describe("with text", () => {
  const TEXT = "Call me Ishmael.\nSome years ago, never mind how long precisely. ".repeat(5);
  const tokens = [...Buffer.from(TEXT)];

  test("--eval prints the perplexities that float64 gives", async () => {
    const checkpoint = await write();
    const flags = ["--format", "fp8-channel", "--eval", textFile("a.txt", TEXT)];
    const { log } = await quantize(checkpoint.folder, newFolder(), flags);
    for (const [when, model] of [
      ["before", checkpoint],
      ["after", roundedInTiles(checkpoint, [1, Infinity])],
    ] as const) {
      const surprise = -referenceLogprobs(model, tokens).reduce((sum, value) => sum + value) / (tokens.length - 1);
      const [, printed, count] = new RegExp(`Perplexity ${when}: ([\\d.]+) \\((\\d+) tokens`).exec(log) ?? [];
      expect(Math.log(Number(printed))).toBeCloseTo(surprise, 2);
      expect(Number(count)).toBe(tokens.length - 1);
    }
  });

  test("--calibration sets the scales of the first layer's input, keys and values", async () => {
    const checkpoint = await write({ architecture: "mistral" });
    const calibrate = (path: string) =>
      quantize(checkpoint.folder, newFolder(), ["--format", "fp8-tensor", "--calibration", path]);
    const { scalarOf, source, tensors } = await calibrate(textFile("a.txt", TEXT));

    const valuesOf = (name: string) => matrixOf(checkpoint, `${name}.weight`).values;
    const [table, gains] = [valuesOf("model.embed_tokens"), valuesOf(`${LAYER}.input_layernorm`)];
    const inputs = [...new Set(tokens.slice(0, -1))].map((token) => {
      const row = table.subarray(token * 160, (token + 1) * 160);
      const size = Math.sqrt(row.reduce((sum, value) => sum + value * value, 0) / 160 + 1e-5);
      return row.map((value, i) => (value / size) * gains[i]);
    });
    const project = (module: string) => {
      const weights = valuesOf(`${LAYER}.self_attn.${module}`);
      return inputs.flatMap((input) =>
        Array.from({ length: 48 }, (_, n) => input.reduce((sum, value, i) => sum + value * weights[n * 160 + i], 0)),
      );
    };
    // Dimensions i and i + 12 of a head turn together.
    const keyLengths = project("k_proj").map((value, i, keys) => (i % 24 < 12 ? Math.hypot(value, keys[i + 12]) : 0));
    const ratio = (name: string, values: number[]) =>
      (448 * scalarOf(`${LAYER}.self_attn.${name}`)) / largestOf(values);
    expect(ratio("k_proj.input_scale", inputs.map(largestOf))).toBeCloseTo(1, 4);
    expect(ratio("v_scale", project("v_proj"))).toBeCloseTo(1, 1.7);
    expect(ratio("k_scale", keyLengths)).toBeCloseTo(1, 1.7);
    expect(scalarOf(`${LAYER}.mlp.down_proj.input_scale`)).toBeGreaterThan(1e-3);
    expect(source.config.quantization_config).toMatchObject({
      config_groups: { group_0: { input_activations: { dynamic: false } } },
      kv_cache_scheme: { num_bits: 8 },
    });

    const windows = `\ufeff${JSON.stringify({ text: TEXT })}\r\n\r\n`;
    for (const path of [textFile("a.JSONL", windows), textFile("a.txt", `\ufeff${TEXT.replaceAll("\n", "\r\n")}`)]) {
      const name = `${LAYER}.mlp.down_proj.input_scale`;
      expect((await calibrate(path)).tensors.get(name)?.values).toEqual(tensors.get(name)?.values);
    }
  });
});

describe("a failure leaves nothing behind", () => {
  const poison = (name: string, values: Float32Array) => name.endsWith("up_proj.weight") && values.fill(Infinity, 5, 6);
  test.each<[string, Partial<TestCheckpointOptions>, () => string[]]>([
    ["up_proj.weight holds NaN or infinity", { format: "f32", adjust: poison }, () => []],
    ["already quantised (FP8 per channel", { format: "channel" }, () => []],
    ["already quantised (FP8 in vectors", { format: "vector" }, () => []],
    ["lacks tensor lm_head.weight", { edit: (tensors) => tensors.delete("lm_head.weight") }, () => []],
    ["holds no text", {}, () => ["--eval", textFile("a.txt", "")]],
    ["as UTF-8 text", {}, () => ["--calibration", textFile("a.txt", Buffer.from("\ufeffwide", "utf16le"))]],
    ["Line 2 of", {}, () => ["--calibration", textFile("a.jsonl", '{"text":"a"}\n{"prompt":"b"}')]],
  ])("%s", async (message, options, flags) => {
    const parent = newFolder();
    const run = startQuantize((await write(options)).folder, join(parent, "out"), [
      "--format",
      "fp8-block",
      ...flags(),
    ]);
    expect(await run.exited).toBe(1);
    expect(run.log()).toMatch(/^error: /);
    expect(run.log()).toContain(message);
    expect(readdirSync(parent)).toEqual([]);
  });

  /** Evaluating this much text keeps the command busy, with its unfinished folder in place. */
  async function startSlowly(parent: string, tokenCount: number) {
    const text = textFile("a.txt", "words ".repeat(tokenCount / 6));
    const flags = ["--format", "nvfp4", "--eval", text, "--max-tokens", String(tokenCount)];
    const run = startQuantize((await write()).folder, join(parent, "out"), flags);
    await vi.waitUntil(() => readdirSync(parent).length > 0, { timeout: 60_000, interval: 5 });
    return run;
  }

  test("a signal", async () => {
    const parent = newFolder();
    const run = await startSlowly(parent, 600_000);
    expect(existsSync(join(parent, "out"))).toBe(false);
    run.process.kill("SIGINT");
    expect(await run.exited).toBe(130);
    expect(readdirSync(parent)).toEqual([]);
  });

  test("a folder of the same name, there at the start or made meanwhile, stays as it is", async () => {
    const parent = newFolder();
    const first = await startSlowly(parent, 6000);
    mkdirSync(join(parent, "out"));
    writeFileSync(join(parent, "out", "config.json"), "mine");
    const second = startQuantize((await write()).folder, join(parent, "out"), ["--format", "nvfp4"]);
    for (const run of [first, second]) {
      expect(await run.exited).toBe(1);
      expect(run.log()).toContain("exists, and nothing is overwritten");
    }
    expect(readdirSync(parent, { recursive: true })).toEqual(["out", join("out", "config.json")]);
    expect(readFileSync(join(parent, "out", "config.json"), "utf8")).toBe("mine");
  });
});
