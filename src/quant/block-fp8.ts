import type { Config } from "../checkpoint/config.js";
import { type Format, formatOf } from "./format.js";
import { fp8Encoding } from "./fp8.js";
import type { Tile } from "./stored-linear.js";

export function readBlockSize(config: Config, key: string): Tile {
  const edges = config.list(key);
  if (edges.length !== 2 || !edges.every((edge) => Number.isInteger(edge) && Number(edge) > 0)) {
    throw config.error(key, "must be two whole numbers above zero, such as [128, 128]");
  }
  return { rows: Number(edges[0]), columns: Number(edges[1]) };
}

/** DeepSeek's format, which Qwen3's FP8 releases share. With `scale_fmt` ue8m0 the scales are powers of two. */
export function blockFp8(config: Config): Format {
  const tile = readBlockSize(config, "weight_block_size");
  config.choice("activation_scheme", ["dynamic"], "dynamic");
  return formatOf(fp8Encoding({ weightScaleNames: ["weight_scale_inv"], tiles: [tile] }));
}
