/** Every architecture's forward pass in float64, written from the maths with nothing from src/. */

import type { TestCheckpoint, TestConfig } from "./checkpoints.js";

type Vector = Float64Array;

/** By its Maclaurin series, which in float64 is good to 1e-9 up to 4; from there on erf is 1 to within 2e-8. */
function erf(x: number) {
  if (Math.abs(x) > 4) return Math.sign(x);
  let sum = 0;
  for (let n = 0, term = x; Math.abs(term) > 1e-12; n++, term *= (-x * x) / n) sum += term / (2 * n + 1);
  return (2 / Math.sqrt(Math.PI)) * sum;
}

const ACTIVATIONS: Record<string, (x: number) => number> = {
  silu: (x) => x / (1 + Math.exp(-x)),
  relu: (x) => Math.max(x, 0),
  gelu: (x) => (x / 2) * (1 + erf(x / Math.SQRT2)),
  gelu_new: (x) => (x / 2) * (1 + Math.tanh(Math.sqrt(2 / Math.PI) * (x + 0.044715 * x ** 3))),
};

function dot(a: Vector, b: Vector, start = 0) {
  let sum = 0;
  for (let index = 0; index < a.length; index++) sum += a[index] * b[start + index];
  return sum;
}

const total = (x: Vector) => x.reduce((sum, value) => sum + value, 0);
const add = (x: Vector, y: Vector, gain = 1) => x.map((value, index) => value + gain * y[index]);
const join = (parts: Vector[]) => Float64Array.from(parts.flatMap((part) => [...part]));
const cut = (x: Vector, size: number) =>
  Array.from({ length: x.length / size }, (_, index) => x.subarray(index * size, (index + 1) * size));

function logSoftmax(x: Vector) {
  const largest = Math.max(...x);
  const normaliser = largest + Math.log(total(x.map((value) => Math.exp(value - largest))));
  return x.map((value) => value - normaliser);
}

/** The angle that a pair turns by for each position, and the length of the rotated vector. */
function rotation(config: TestConfig, size: number, pair: number) {
  const rope = { rope_theta: config.rope_theta, ...config.rope_scaling, ...config.rope_parameters };
  const { factor, original_max_position_embeddings: original } = rope;
  const plain = 1 / rope.rope_theta ** ((2 * pair) / size);
  const between = (x: number, from: number, to: number) => Math.min(Math.max((x - from) / (to - from), 0), 1);
  const slowed = (share: number) => (1 - share) * plain + (share * plain) / factor;
  switch (rope.rope_type ?? rope.type) {
    case "linear":
      return { angle: slowed(1), length: 1 };
    case "llama3": {
      const wavelength = (2 * Math.PI) / plain;
      return { angle: slowed(between(original / wavelength, rope.high_freq_factor, rope.low_freq_factor)), length: 1 };
    }
    case "yarn": {
      const edge = (beta: number) => ((size / 2) * Math.log(original / beta / 2 / Math.PI)) / Math.log(rope.rope_theta);
      const share = between(pair, Math.max(Math.floor(edge(32)), 0), Math.ceil(edge(1)));
      return { angle: slowed(share), length: 1 + Math.log(factor) / 10 };
    }
    default:
      return { angle: plain, length: 1 };
  }
}

interface Heads {
  queries: Vector[];
  keys: Vector[];
  values: Vector[];
}

/** Takes one token at a time, and gives the logprobs of the next. */
class ReferenceModel {
  private readonly config: TestConfig;
  private readonly seen: Heads[][] = [];
  private position = 0;

  constructor(private readonly checkpoint: Pick<TestCheckpoint, "config" | "exact">) {
    this.config = checkpoint.config;
  }

  next(token: number) {
    const logits = "n_embd" in this.config ? this.gpt(token) : this.llama(token);
    this.position++;
    return logSoftmax(logits);
  }

  private gpt(token: number) {
    const { config } = this;
    const size = config.n_embd / config.n_head;
    let hidden = add(this.row("transformer.wte", token), this.row("transformer.wpe", this.position));
    for (let layer = 0; layer < config.n_layer; layer++) {
      const name = `transformer.h.${layer}`;
      const linear = (module: string, x: Vector) => this.linear(`${name}.${module}`, x, config.model_type === "gpt2");
      const all = cut(linear("attn.c_attn", this.layerNorm(`${name}.ln_1`, hidden)), size);
      const everyThird = (kind: number) => all.filter((_, index) => index % 3 === kind);
      const heads =
        config.multi_query === false
          ? { queries: everyThird(0), keys: everyThird(1), values: everyThird(2) }
          : this.unstack(all, config.n_head);
      const scale = size ** -0.5 / (config.scale_attn_by_inverse_layer_idx ? layer + 1 : 1);
      hidden = add(hidden, linear("attn.c_proj", this.attend(layer, heads, scale)));
      const inner = linear("mlp.c_fc", this.layerNorm(`${name}.ln_2`, hidden));
      hidden = add(hidden, linear("mlp.c_proj", inner.map(ACTIVATIONS[config.activation_function])));
    }
    return this.linear("transformer.wte", this.layerNorm("transformer.ln_f", hidden));
  }

  private llama(token: number) {
    const { config } = this;
    const size = config.head_dim ?? config.hidden_size / config.num_attention_heads;
    const branch = config.residual_multiplier ?? 1;
    let hidden: Vector = this.row("model.embed_tokens", token).map((x) => x * (config.embedding_multiplier ?? 1));
    for (let layer = 0; layer < config.num_hidden_layers; layer++) {
      const name = `model.layers.${layer}`;
      const project = (block: string, parts: string[], x: Vector) => {
        const modules = parts.map((part) => `${name}.${block}.${part}_proj`);
        return join(modules.filter((module) => this.has(module)).map((module) => this.linear(module, x)));
      };
      const qkv = project("self_attn", ["q", "k", "v", "qkv"], this.rmsNorm(`${name}.input_layernorm`, hidden));
      const { queries, keys, values } = this.unstack(cut(qkv, size), config.num_attention_heads);
      const place = (norm: string) => (head: Vector) =>
        this.rotate(config.model_type === "qwen3" ? this.rmsNorm(`${name}.self_attn.${norm}`, head) : head);
      const heads = { queries: queries.map(place("q_norm")), keys: keys.map(place("k_norm")), values };
      const slides =
        (config.model_type === "mistral" && config.layer_types?.[layer] !== "full_attention") ||
        (config.use_sliding_window && layer >= config.max_window_layers);
      const scale = config.attention_multiplier ?? size ** -0.5;
      const mixed = this.attend(layer, heads, scale, slides ? config.sliding_window : undefined);
      hidden = add(hidden, project("self_attn", ["o"], mixed), branch);

      const normed = this.rmsNorm(`${name}.post_attention_layernorm`, hidden);
      const [gate, up] = cut(project("mlp", ["gate", "up", "gate_up"], normed), config.intermediate_size);
      const inner = gate.map((x, index) => ACTIVATIONS[config.hidden_act](x) * up[index]);
      hidden = add(hidden, project("mlp", ["down"], inner), branch);
    }
    const head = this.has("lm_head") ? "lm_head" : "model.embed_tokens";
    return this.linear(head, this.rmsNorm("model.norm", hidden)).map((x) => x / (config.logits_scaling ?? 1));
  }

  private unstack(all: Vector[], queries: number): Heads {
    const firstValue = (all.length + queries) / 2;
    return { queries: all.slice(0, queries), keys: all.slice(queries, firstValue), values: all.slice(firstValue) };
  }

  private attend(layer: number, heads: Heads, scale: number, window?: number) {
    this.seen[layer] = [...(this.seen[layer] ?? []), heads];
    const visible = window ? this.seen[layer].slice(-window) : this.seen[layer];
    return join(
      heads.queries.map((query, head) => {
        const shared = Math.floor((head * heads.keys.length) / heads.queries.length);
        const weights = logSoftmax(Float64Array.from(visible, ({ keys }) => scale * dot(query, keys[shared])));
        const mix = new Float64Array(query.length);
        visible.forEach(({ values }, index) => {
          const weight = Math.exp(weights[index]);
          for (let column = 0; column < mix.length; column++) mix[column] += weight * values[shared][column];
        });
        return mix;
      }),
    );
  }

  private rotate(head: Vector) {
    const half = head.length / 2;
    const rotated = new Float64Array(head.length);
    for (let pair = 0; pair < half; pair++) {
      const { angle, length } = rotation(this.config, head.length, pair);
      const [cos, sin] = [Math.cos(this.position * angle), Math.sin(this.position * angle)];
      rotated[pair] = length * (head[pair] * cos - head[pair + half] * sin);
      rotated[pair + half] = length * (head[pair] * sin + head[pair + half] * cos);
    }
    return rotated;
  }

  private rmsNorm(module: string, x: Vector) {
    const { values } = this.tensor(`${module}.weight`);
    const size = Math.sqrt(dot(x, x) / x.length + (this.config.rms_norm_eps ?? this.config.layer_norm_epsilon));
    return x.map((value, index) => (value / size) * values[index]);
  }

  private layerNorm(module: string, x: Vector) {
    const mean = total(x) / x.length;
    const centred = x.map((value) => value - mean);
    return add(this.rmsNorm(module, centred), this.tensor(`${module}.bias`).values);
  }

  private linear(module: string, x: Vector, transposed = false) {
    const { values } = this.tensor(`${module}.weight`);
    const y = new Float64Array(values.length / x.length);
    for (let row = 0; row < y.length; row++) {
      if (!transposed) y[row] = dot(x, values, row * x.length);
      else for (let column = 0; column < x.length; column++) y[row] += x[column] * values[column * y.length + row];
    }
    const bias = this.checkpoint.exact.get(`${module}.bias`);
    return bias ? add(y, bias.values) : y;
  }

  private row(module: string, index: number) {
    const { shape, values } = this.tensor(`${module}.weight`);
    return values.subarray(index * shape[1], (index + 1) * shape[1]);
  }

  private has(module: string) {
    return this.checkpoint.exact.has(`${module}.weight`);
  }

  private tensor(name: string) {
    const tensor = this.checkpoint.exact.get(name);
    if (!tensor) throw new Error(`The test checkpoint lacks ${name}`);
    return tensor;
  }
}

/** The logprob of each token after the first. */
export function referenceLogprobs(checkpoint: Pick<TestCheckpoint, "config" | "exact">, tokens: number[]) {
  const model = new ReferenceModel(checkpoint);
  return tokens.slice(1).map((token, index) => model.next(tokens[index])[token]);
}

/** The size of each difference, smallest first. NaN sorts last. */
function sortedErrors(actual: number[], expected: number[]) {
  if (actual.length !== expected.length) throw new Error(`Got ${actual.length} logprobs, not ${expected.length}`);
  return Float64Array.from(actual, (value, index) => Math.abs(value - expected[index])).sort();
}

export const largestError = (actual: number[], expected: number[]) => sortedErrors(actual, expected)[actual.length - 1];
export const medianError = (actual: number[], expected: number[]) => sortedErrors(actual, expected)[actual.length >> 1];
