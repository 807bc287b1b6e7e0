/** Tiny random checkpoints in real on-disk formats. */

import { mkdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { quantizeTiles, TEST_FORMATS, type TestFormat } from "./checkpoint-formats.js";
import { TEST_EOS_TOKEN, TEST_VOCABULARY_SIZE, tokenizerFiles } from "./checkpoint-tokenizer.js";
import { roundTo, type TestTensor, writeSafetensors } from "./stored-tensors.js";

// biome-ignore lint/suspicious/noExplicitAny: a config holds whatever a test puts in it
export type TestConfig = Record<string, any>;

const GPT = { n_embd: 256, n_layer: 2, n_head: 4, n_positions: 1024, layer_norm_epsilon: 1e-5 };
const DENSE = {
  hidden_size: 256,
  intermediate_size: 384,
  num_hidden_layers: 2,
  num_attention_heads: 4,
  num_key_value_heads: 2,
  max_position_embeddings: 1024,
  rms_norm_eps: 1e-5,
  rope_theta: 10000,
  hidden_act: "silu",
  tie_word_embeddings: false,
};
const BIASES = { attention_bias: true, mlp_bias: true };

export const TEST_ARCHITECTURES = {
  gpt2: { ...GPT, activation_function: "gelu_new" },
  gpt_bigcode: { ...GPT, activation_function: "gelu", multi_query: true },
  llama: {
    ...DENSE,
    ...BIASES,
    rope_scaling: {
      rope_type: "llama3",
      factor: 8,
      low_freq_factor: 1,
      high_freq_factor: 4,
      original_max_position_embeddings: 64,
    },
  },
  mistral: { ...DENSE, sliding_window: 12 },
  granite: {
    ...DENSE,
    ...BIASES,
    embedding_multiplier: 2,
    residual_multiplier: 0.5,
    attention_multiplier: 0.0625,
    logits_scaling: 0.75,
  },
  qwen2: { ...DENSE, tie_word_embeddings: true },
  qwen3: { ...DENSE, head_dim: 128 },
};

export type TestArchitecture = keyof typeof TEST_ARCHITECTURES;

export interface TestCheckpointOptions {
  architecture: TestArchitecture;
  format: TestFormat;
  seed?: number;
  /** Replaces keys of config.json; the tensors follow it. */
  config?: TestConfig;
  /** Store `qkv_proj` and `gate_up_proj` in place of their parts. */
  fused?: boolean;
  /** How many files to deal the tensors into. */
  files?: number;
  /** Changes a tensor's values before they are rounded or quantised. */
  adjust?: (name: string, values: Float32Array) => void;
  /** The format of one linear, where it is not `format`. */
  formatOf?: (module: string) => TestFormat | undefined;
  /** Changes what is written, and not what the result says of it. */
  edit?: (tensors: Map<string, TestTensor>) => void;
}

export interface TestCheckpoint {
  folder: string;
  config: TestConfig;
  /** What each weight and bias stands for, dequantised. */
  exact: Map<string, { shape: number[]; values: Float64Array }>;
}

interface Module {
  name: string;
  kind: "table" | "norm" | "linear";
  shape: number[];
  biasLength?: number;
}

function gptModules(config: TestConfig): Module[] {
  const hidden = config.n_embd;
  const inner = config.n_inner ?? 4 * hidden;
  const keys = config.multi_query ? hidden / config.n_head : hidden;
  const norm = (name: string): Module => ({ name, kind: "norm", shape: [hidden], biasLength: hidden });
  const linear = (name: string, rows: number, columns: number): Module => {
    return {
      name,
      kind: "linear",
      shape: config.model_type === "gpt2" ? [columns, rows] : [rows, columns],
      biasLength: rows,
    };
  };
  const layers = Array.from({ length: config.n_layer }, (_, index) => `transformer.h.${index}`);
  return [
    { name: "transformer.wte", kind: "table", shape: [config.vocab_size, hidden] },
    { name: "transformer.wpe", kind: "table", shape: [config.n_positions, hidden] },
    norm("transformer.ln_f"),
    ...layers.flatMap((layer) => [
      norm(`${layer}.ln_1`),
      linear(`${layer}.attn.c_attn`, hidden + 2 * keys, hidden),
      linear(`${layer}.attn.c_proj`, hidden, hidden),
      norm(`${layer}.ln_2`),
      linear(`${layer}.mlp.c_fc`, inner, hidden),
      linear(`${layer}.mlp.c_proj`, hidden, inner),
    ]),
  ];
}

function llamaModules(config: TestConfig, fused: boolean): Module[] {
  const { hidden_size: hidden, intermediate_size: inner, model_type: type } = config;
  const headSize = config.head_dim ?? hidden / config.num_attention_heads;
  const queries = config.num_attention_heads * headSize;
  const keys = config.num_key_value_heads * headSize;
  const modules: Module[] = [];
  const table = (name: string) => modules.push({ name, kind: "table", shape: [config.vocab_size, hidden] });
  const norm = (name: string, size = hidden) => modules.push({ name, kind: "norm", shape: [size] });
  const linears = (prefix: string, rowsByName: Record<string, number>, columns: number, bias?: boolean) => {
    for (const [name, rows] of Object.entries(rowsByName)) {
      const biasLength = bias ? rows : undefined;
      modules.push({ name: `${prefix}.${name}_proj`, kind: "linear", shape: [rows, columns], biasLength });
    }
  };
  table("model.embed_tokens");
  norm("model.norm");
  if (!config.tie_word_embeddings) table("lm_head");
  for (let index = 0; index < config.num_hidden_layers; index++) {
    const layer = `model.layers.${index}`;
    const qkv: Record<string, number> = fused ? { qkv: queries + 2 * keys } : { q: queries, k: keys, v: keys };
    norm(`${layer}.input_layernorm`);
    linears(`${layer}.self_attn`, qkv, hidden, config.attention_bias || type === "qwen2");
    linears(`${layer}.self_attn`, { o: hidden }, queries, config.attention_bias);
    if (type === "qwen3") for (const name of ["q_norm", "k_norm"]) norm(`${layer}.self_attn.${name}`, headSize);
    norm(`${layer}.post_attention_layernorm`);
    linears(`${layer}.mlp`, fused ? { gate_up: 2 * inner } : { gate: inner, up: inner }, hidden, config.mlp_bias);
    linears(`${layer}.mlp`, { down: hidden }, inner, config.mlp_bias);
  }
  return modules;
}

/** Uniform in [0, 1). */
export function seededRandom(seed: number) {
  let state = Math.imul(seed + 1, 0x9e3779b1);
  return () => {
    state = (Math.imul(state, 1664525) + 1013904223) | 0;
    return (Math.imul(state ^ (state >>> 15), 0x2c1b3c6d) >>> 8) / 2 ** 24;
  };
}

export function randomTokens(count: number, seed: number) {
  const random = seededRandom(seed);
  return Array.from({ length: count }, () => Math.floor(random() * 256));
}

function randomValues(random: () => number, kind: Module["kind"] | "bias", shape: number[]) {
  const [rows, columns = 1] = shape;
  const mean = kind === "norm" ? 1 : 0;
  const deviation = { bias: 0.3, norm: 0.2, table: 2 / Math.sqrt(columns), linear: 1 / Math.sqrt(columns) }[kind];
  // Neighbouring blocks of a linear differ in size, so that a misplaced scale shows.
  const across = Math.ceil(columns / 128);
  const gains = Array.from({ length: Math.ceil(rows / 128) * across }, () => (kind === "linear" ? 0.35 + random() : 1));
  const values = new Float32Array(rows * columns);
  for (let row = 0; row < rows; row++) {
    for (let column = 0; column < columns; column++) {
      const noise = (random() - random()) * Math.sqrt(6);
      values[row * columns + column] = mean + noise * deviation * gains[(row >> 7) * across + (column >> 7)];
    }
  }
  return values;
}

async function writeWeights(folder: string, tensors: Map<string, TestTensor>, files: number) {
  if (files === 1) return writeSafetensors(join(folder, "model.safetensors"), tensors);
  const fileOf = (index: number) => `model-${(index % files) + 1}-of-${files}.safetensors`;
  for (let file = 0; file < files; file++) {
    await writeSafetensors(
      join(folder, fileOf(file)),
      [...tensors].filter((_, index) => index % files === file),
    );
  }
  const weightMap = Object.fromEntries([...tensors.keys()].map((name, index) => [name, fileOf(index)]));
  await writeFile(join(folder, "model.safetensors.index.json"), JSON.stringify({ weight_map: weightMap }));
}

export async function writeCheckpointFiles(
  folder: string,
  config: TestConfig,
  tensors: Map<string, TestTensor>,
  files = 1,
) {
  await mkdir(folder, { recursive: true });
  await writeWeights(folder, tensors, files);
  for (const [file, content] of Object.entries({ "config.json": config, ...tokenizerFiles() })) {
    await writeFile(join(folder, file), JSON.stringify(content, null, 2));
  }
}

/** Two layers of width 256 with four heads, 1,024 positions and a 259-token vocabulary, unless `config` differs. */
export async function writeTestCheckpoint(folder: string, options: TestCheckpointOptions): Promise<TestCheckpoint> {
  const { architecture, seed = 0, fused = false, files = 1 } = options;
  const format = TEST_FORMATS[options.format];
  const config: TestConfig = {
    model_type: architecture,
    vocab_size: TEST_VOCABULARY_SIZE,
    eos_token_id: TEST_EOS_TOKEN,
    ...TEST_ARCHITECTURES[architecture],
    quantization_config: format.quantizationConfig,
    ...options.config,
  };
  const random = seededRandom(seed);
  const tensors = new Map<string, TestTensor>();
  const exact: TestCheckpoint["exact"] = new Map();
  const draw = (name: string, kind: Module["kind"] | "bias", shape: number[]): TestTensor => {
    const values = randomValues(random, kind, shape);
    options.adjust?.(name, values);
    const tensor = { dtype: format.plain, shape, values: roundTo(format.plain, values) };
    tensors.set(name, tensor);
    exact.set(name, { shape, values: new Float64Array(tensor.values) });
    return tensor;
  };
  for (const { name, kind, shape, biasLength } of "n_embd" in config
    ? gptModules(config)
    : llamaModules(config, fused)) {
    const weight = draw(`${name}.weight`, kind, shape);
    if (biasLength) draw(`${name}.bias`, "bias", [biasLength]);
    const formatName = options.formatOf?.(name) ?? (kind === "linear" ? options.format : undefined);
    if (!formatName) continue;
    const encoded = TEST_FORMATS[formatName].encode(weight, architecture === "gpt2");
    tensors.delete(`${name}.weight`);
    for (const [suffix, tensor] of Object.entries(encoded.stored)) tensors.set(`${name}.${suffix}`, tensor);
    exact.set(`${name}.weight`, { shape, values: encoded.exact });
  }
  options.edit?.(tensors);
  await writeCheckpointFiles(folder, config, tensors, files);
  return { folder, config, exact };
}

/** What a 16-bit checkpoint stands for once each output of every layer's linears has an FP8 scale of its own. */
export function quantizedAtLoad(checkpoint: TestCheckpoint): TestCheckpoint {
  const exact = new Map(checkpoint.exact);
  for (const [name, { shape, values }] of checkpoint.exact) {
    if (shape.length !== 2 || !/\.\d+\./.test(name)) continue;
    const output = checkpoint.config.model_type === "gpt2" ? [shape[0], 1] : [1, shape[1]];
    exact.set(name, {
      shape,
      values: quantizeTiles({ dtype: "F32", shape, values: new Float32Array(values) }, output).exact,
    });
  }
  return { ...checkpoint, exact };
}
