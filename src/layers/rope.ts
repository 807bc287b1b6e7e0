import type { Config } from "../checkpoint/config.js";

export interface RopeTable {
  /** Radians per position, for each pair of a head. */
  frequencies: Float32Array;
  /** Multiplies the rotated queries and keys. */
  gain: number;
  /** What latent attention multiplies its scores by. Other families ignore it. */
  scoreGain: number;
  /** The context length that the scaling stretches the model to. */
  maxPositions: number;
}

interface Unscaled {
  theta: number;
  headSize: number;
  maxPositions: number;
}

/** Every kind of scaling blends each frequency with the same frequency divided by `factor`. */
interface Scaling {
  factor: number;
  /** The share of the unscaled frequency, before it is clamped to [0, 1]. */
  kept(frequency: number, pair: number): number;
  gain?: number;
  scoreGain?: number;
  maxPositions?: number;
}

function linear(config: Config, { maxPositions }: Unscaled): Scaling {
  const factor = config.positive("factor");
  return { factor, kept: () => 0, maxPositions: maxPositions * factor };
}

function llama3(config: Config): Scaling {
  const original = config.count("original_max_position_embeddings");
  const low = config.positive("low_freq_factor");
  const high = config.positive("high_freq_factor");
  if (high < low) throw config.error("high_freq_factor", "is below low_freq_factor");
  const turns = (frequency: number): number => (original * frequency) / (2 * Math.PI);
  return { factor: config.positive("factor"), kept: (frequency) => (turns(frequency) - low) / (high - low || 1e-9) };
}

function yarn(config: Config, { theta, headSize, maxPositions }: Unscaled): Scaling {
  const original = config.count("original_max_position_embeddings", maxPositions);
  const factor = config.positive("factor", maxPositions / original);
  // The pair that makes so many turns over the original context.
  const pairOf = (turns: number): number =>
    (headSize * Math.log(original / (2 * Math.PI * turns))) / (2 * Math.log(theta));
  const fast = pairOf(config.positive("beta_fast", 32));
  const slow = pairOf(config.positive("beta_slow", 1));
  const truncate = config.flag("truncate", true);
  const low = Math.max(truncate ? Math.floor(fast) : fast, 0);
  const high = Math.min(truncate ? Math.ceil(slow) : slow, headSize - 1);
  const magnitude = (weight: number): number => 1 + 0.1 * weight * Math.log(Math.max(factor, 1));
  const [rotated, all] = ["mscale", "mscale_all_dim"].map((key) => config.positiveOrZero(key));
  const gain = rotated && all ? magnitude(rotated) / magnitude(all) : magnitude(1);
  return {
    factor,
    kept: (_, pair) => 1 - (pair - low) / (high - low || 0.001),
    gain: config.positive("attention_factor", gain),
    scoreGain: magnitude(all) ** 2,
    maxPositions: original * factor,
  };
}

const SCALINGS: Record<string, (config: Config, unscaled: Unscaled) => Scaling> = {
  default: () => ({ factor: 1, kept: () => 1 }),
  linear,
  llama3,
  yarn,
};

/** A family with no default share always rotates whole heads. */
function rotatedSize(owners: readonly Config[], headSize: number, defaultShare?: number): number {
  const key = "partial_rotary_factor";
  if (defaultShare === undefined) for (const owner of owners) owner.choice(key, [1], 1);
  const owner = owners.find((candidate) => candidate.has(key)) ?? owners[0];
  const size = Math.floor(headSize * owner.positive(key, defaultShare ?? 1));
  if (size > 0 && size <= headSize && size % 2 === 0) return size;
  throw owner.error(key, `rotates ${size} of a head's ${headSize} dimensions, but must rotate some of its pairs`);
}

/** What a family means by leaving `rope_theta` and `partial_rotary_factor` out. */
export interface RopeDefaults {
  theta?: number;
  rotatedShare?: number;
}

/** transformers 4 writes `rope_theta` and `rope_scaling`; version 5 puts both in `rope_parameters`. */
export function readRope(
  config: Config,
  wholeSize: number,
  maxPositions: number,
  defaults: RopeDefaults = {},
): RopeTable {
  const parameters = config.section("rope_parameters");
  const section = config.has("rope_scaling") ? config.section("rope_scaling") : parameters;
  const owners = [section, parameters, config];
  const headSize = rotatedSize(owners, wholeSize, defaults.rotatedShare);
  const thetaOwner = owners.find((owner) => owner.has("rope_theta")) ?? config;
  const theta = thetaOwner.positive("rope_theta", defaults.theta ?? 10_000);
  if (theta <= 1) throw thetaOwner.error("rope_theta", `must be above 1, but is ${theta}`);

  const scale = section.lookUp(section.has("rope_type") ? "rope_type" : "type", SCALINGS, "default");
  const scaling = scale(section, { theta, headSize, maxPositions });
  const frequencies = Float32Array.from({ length: headSize / 2 }, (_, pair) => {
    const frequency = theta ** ((-2 * pair) / headSize);
    const kept = Math.min(Math.max(scaling.kept(frequency, pair), 0), 1);
    return frequency * (kept + (1 - kept) / scaling.factor);
  });
  const stretched = Math.floor(scaling.maxPositions ?? 0);
  const { gain = 1, scoreGain = 1 } = scaling;
  return { frequencies, gain, scoreGain, maxPositions: Math.max(maxPositions, stretched) };
}
