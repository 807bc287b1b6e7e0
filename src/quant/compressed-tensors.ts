import type { Config } from "../checkpoint/config.js";
import { FP4_GROUP_COLUMNS } from "../program/ops.js";
import { readBlockSize } from "./block-fp8.js";
import { type Encoding, type Format, formatOf } from "./format.js";
import { type Fp8Storage, fp8Encoding } from "./fp8.js";
import { MXFP4, MXFP4_GROUP_COLUMNS } from "./mxfp4.js";
import { COMPRESSED_NVFP4 } from "./nvfp4.js";
import { TILES } from "./scales.js";
import { declaresTwoOfFour, sparseFp8 } from "./sparse-fp8.js";
import type { Tile } from "./stored-linear.js";
import { UNQUANTIZED } from "./unquantized.js";

const CONTAINERS = ["float-quantized", "naive-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "dense"];

const STRATEGIES: Record<string, (weights: Config) => Tile> = {
  tensor: () => TILES.tensor,
  channel: () => TILES.channel,
  group: (weights) => ({ rows: 1, columns: weights.count("group_size") }),
  block: (weights) => readBlockSize(weights, "block_structure"),
};

function readBits(scheme: Config, supported: number[]): number {
  scheme.choice("type", ["float"]);
  scheme.choice("symmetric", [true], true);
  return scheme.choice("num_bits", supported);
}

function hasStaticInput(group: Config): boolean {
  if (!group.has("input_activations")) return false;
  const input = group.section("input_activations");
  readBits(input, [8]);
  return !input.flag("dynamic", false);
}

function readFp8Storage(groups: readonly Config[]): Fp8Storage {
  const weights = groups.map((group) => group.section("weights"));
  return {
    weightScaleNames: ["weight_scale"],
    inputScaleNames: ["input_scale"],
    tiles:
      groups.length === 0 ? [TILES.channel] : weights.map((scheme) => scheme.lookUp("strategy", STRATEGIES)(scheme)),
    staticInput: groups.length > 0 && groups.every(hasStaticInput),
  };
}

function readFp4Encoding(group: Config): Encoding {
  const size = group.section("weights").choice("group_size", [FP4_GROUP_COLUMNS, MXFP4_GROUP_COLUMNS]);
  return size === FP4_GROUP_COLUMNS ? COMPRESSED_NVFP4 : MXFP4;
}

/** llm-compressor's format. Its groups' `targets` and `ignore` patterns are not needed: the tensors tell the same. */
export function compressedTensors(config: Config): Format {
  config.choice("format", [...CONTAINERS, "mixed-precision"], "dense");
  if (config.section("transform_config").keys().length > 0) throw config.error("transform_config", "is not supported");
  const declared = config.section("config_groups");
  const groups = declared.keys().map((name) => declared.section(name));
  for (const group of groups) group.choice("format", CONTAINERS, "dense");
  const ofBits = (bits: number): Config[] =>
    groups.filter((group) => readBits(group.section("weights"), [8, 4]) === bits);
  const fp4 = [...new Set(ofBits(4).map(readFp4Encoding))];
  const storage = readFp8Storage(ofBits(8));
  const sparsity = config.section("sparsity_config");
  const sparse = declaresTwoOfFour(sparsity);
  const fp8 = sparse ? sparseFp8(sparsity, storage) : fp8Encoding(storage);

  if (groups.length > 0) return ofBits(8).length > 0 ? formatOf(fp8, ...fp4) : formatOf(...fp4);
  // What is only pruned, or has only KV scales, may still hold 16-bit values behind bitmasks.
  if (sparse || config.has("kv_cache_scheme")) return { ...UNQUANTIZED, encodings: sparse ? [fp8] : [] };
  throw config.error("config_groups", "is missing");
}
