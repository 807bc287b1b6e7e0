import type { Config } from "../checkpoint/config.js";
import { BLOCK_EDGE, type Format, fp8Format } from "./format.js";

export function checkBlockSize(config: Config, key: string): void {
  const size = JSON.stringify(config.list(key));
  const supported = JSON.stringify([BLOCK_EDGE, BLOCK_EDGE]);
  if (size !== supported) throw config.error(key, `is ${size}, which is not supported (supported: ${supported})`);
}

/** DeepSeek's format, which Qwen3's FP8 releases share. */
export function blockFp8(config: Config): Format {
  checkBlockSize(config, "weight_block_size");
  config.choice("activation_scheme", ["dynamic"], "dynamic");
  return fp8Format({
    weightScaleNames: ["weight_scale_inv"],
    inputScaleNames: [],
    layouts: ["block"],
    staticInput: false,
  });
}
