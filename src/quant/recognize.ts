import type { Config } from "../checkpoint/config.js";
import { autoFp8 } from "./auto-fp8.js";
import { blockFp8 } from "./block-fp8.js";
import { compressedTensors } from "./compressed-tensors.js";
import type { Format } from "./format.js";
import { UNQUANTIZED } from "./unquantized.js";

const METHODS: Record<string, (config: Config) => Format> = {
  fp8: (config) => (config.has("weight_block_size") ? blockFp8(config) : autoFp8(config)),
  "compressed-tensors": compressedTensors,
};

export function recognizeFormat(config: Config): Format {
  // Until late 2024, llm-compressor wrote the second name.
  const key = ["quantization_config", "compression_config"].find((name) => config.has(name));
  if (!key) return UNQUANTIZED;
  const quantization = config.section(key);
  return quantization.lookUp("quant_method", METHODS)(quantization);
}
