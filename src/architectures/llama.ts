import type { Config } from "../checkpoint/config.js";
import { Attention, type AttentionSpec, type HeadShape, stackedHeads } from "../layers/attention.js";
import { ACTIVATIONS, type ChannelRows, Mlp } from "../layers/mlp.js";
import { type RopeDefaults, readRope } from "../layers/rope.js";
import type { Shard } from "../layers/shard.js";
import type { Norm } from "../program/ops.js";
import type { ModuleReader } from "../quant/reader.js";
import type { StoredLinear } from "../quant/stored-linear.js";
import { type Architecture, checkWidth, type Families, HEAD_LIMIT } from "./architecture.js";
import { type BlockBuilder, type ExpertsPlan, Stack } from "./stack.js";

/** How a family that uses Llama's tensor names differs from it. */
export interface LlamaVariant {
  biases?: { qkv?: boolean; output?: boolean; mlp?: boolean };
  /** What the family's config means by leaving a key out. */
  defaults?: RopeDefaults & { headSize?: number; maxPositions?: number; epsilon?: number };
  /** RMS norms on each head's query and key. */
  headNorms?: boolean;
  /** `q_proj` holds a gate behind each head's query. */
  gated?: boolean;
  /** How many hidden states, side by side, attention reads. */
  inputs?: number;
  /** How many keys a query sees; 0 means all. */
  window?: (layer: number) => number;
  gains?: { embedding: number; scores: number; branch: number; logits: number };
  /** A layer's experts, or nothing where it has a plain MLP. */
  experts?: (layer: number) => ExpertsPlan | undefined;
}

export interface LlamaAttention extends Pick<Architecture, "heads" | "maxPositions"> {
  withWindow(window: number): (shard: Shard, layer: string, norm?: Norm) => Attention;
}

function readHeads(config: Config, hidden: number, defaultSize?: number): HeadShape {
  const heads = config.count("num_attention_heads", undefined, HEAD_LIMIT);
  const kvHeads = config.count("num_key_value_heads", heads);
  if (heads % kvHeads !== 0)
    throw config.error("num_key_value_heads", `is ${kvHeads}, which does not divide ${heads} heads`);
  const headSize = config.count("head_dim", defaultSize ?? hidden / heads, HEAD_LIMIT);
  const sizeKey = config.has("head_dim") ? "head_dim" : "num_attention_heads";
  return { heads, kvHeads, headSize: checkWidth(config, sizeKey, headSize, "a head size") };
}

type ReadProjection = (name: string, rows: number) => StoredLinear;

function readQkv(
  modules: ModuleReader,
  prefix: string,
  shape: HeadShape,
  gated: boolean,
  read: ReadProjection,
): Pick<AttentionSpec, "qkv" | "gate"> {
  const { headSize } = shape;
  const [queries, keys] = [shape.heads * headSize, shape.kvHeads * headSize];
  if (!gated && modules.has(`${prefix}.qkv_proj`)) {
    return { qkv: stackedHeads(read(`${prefix}.qkv_proj`, queries + 2 * keys), shape) };
  }
  const pitch = gated ? 2 * headSize : headSize;
  const query = { source: read(`${prefix}.q_proj`, shape.heads * pitch), pitch };
  const [key, value] = ["k_proj", "v_proj"].map((module) => ({ source: read(`${prefix}.${module}`, keys) }));
  return { qkv: [query, key, value], gate: gated ? { ...query, firstRow: headSize } : undefined };
}

function readGateUp(modules: ModuleReader, prefix: string, width: number, read: ReadProjection): ChannelRows[] {
  if (!modules.has(`${prefix}.gate_up_proj`)) {
    return [{ source: read(`${prefix}.gate_proj`, width) }, { source: read(`${prefix}.up_proj`, width) }];
  }
  const source = read(`${prefix}.gate_up_proj`, 2 * width);
  return [{ source }, { source, firstRow: width }];
}

export function llamaAttention(stack: Stack, variant: LlamaVariant): LlamaAttention {
  const { config, hidden } = stack;
  const { biases = {}, defaults = {}, gated = false } = variant;
  const shape = readHeads(config, hidden, defaults.headSize);
  const positions = config.count("max_position_embeddings", defaults.maxPositions ?? 2048);
  const table = readRope(config, shape.headSize, positions, defaults);
  const withWindow: LlamaAttention["withWindow"] = (window) => (shard, layer, norm) => {
    const { modules } = shard;
    const name = `${layer}.self_attn`;
    const read: ReadProjection = (module, rows) =>
      modules.linear(module, { rows, columns: (variant.inputs ?? 1) * hidden }, biases.qkv ?? false);
    const headNorm = (module: string): Norm | undefined =>
      variant.headNorms ? stack.norm(shard, `${name}.${module}`, shape.headSize) : undefined;
    const outputShape = { rows: hidden, columns: shape.heads * shape.headSize };
    return new Attention(shard, {
      name,
      ...shape,
      norm,
      ...readQkv(modules, name, shape, gated, read),
      output: modules.linear(`${name}.o_proj`, outputShape, biases.output ?? false),
      queryNorm: headNorm("q_norm"),
      keyNorm: headNorm("k_norm"),
      rope: { frequencies: shard.memory.floats(table.frequencies), gain: table.gain },
      scale: variant.gains?.scores ?? shape.headSize ** -0.5,
      window,
    });
  };
  return { heads: shape.heads, maxPositions: table.maxPositions, withWindow };
}

export function llamaMlp({ config, hidden }: Stack, bias = false, module = "mlp"): BlockBuilder {
  const width = config.count("intermediate_size");
  const activation = config.lookUp("hidden_act", ACTIVATIONS, "silu");
  return (shard, layer, norm) => {
    const { modules } = shard;
    const name = `${layer}.${module}`;
    const inputs = readGateUp(modules, name, width, (part, rows) =>
      modules.linear(part, { rows, columns: hidden }, bias),
    );
    const down = modules.linear(`${name}.down_proj`, { rows: hidden, columns: width }, bias);
    return new Mlp(shard, { norm, activation, inputs, down });
  };
}

export function llamaFamily(config: Config, variant: LlamaVariant): Architecture {
  const stack = new Stack(config, { gains: variant.gains, epsilon: variant.defaults?.epsilon });
  const { withWindow, ...facts } = llamaAttention(stack, variant);
  return stack.architecture(facts, (layer) => {
    const experts = variant.experts?.(layer);
    return [
      withWindow(variant.window?.(layer) ?? 0),
      experts ? stack.experts(experts) : llamaMlp(stack, variant.biases?.mlp),
    ];
  });
}

export function llamaBiases(config: Config): LlamaVariant["biases"] {
  const attention = config.flag("attention_bias", false);
  return { qkv: attention, output: attention, mlp: config.flag("mlp_bias", false) };
}

function llama(config: Config): Architecture {
  return llamaFamily(config, { biases: llamaBiases(config) });
}

export const FAMILIES: Families = { llama };
