import type { Config } from "../checkpoint/config.js";
import type { JsonObject } from "../checkpoint/json.js";
import { UserError } from "../errors.js";
import { autoFp8 } from "./auto-fp8.js";
import { blockFp8 } from "./block-fp8.js";
import { compressedTensors } from "./compressed-tensors.js";
import { fbgemmFp8 } from "./fbgemm-fp8.js";
import type { Format } from "./format.js";
import type { MethodName } from "./method-names.js";
import { modelOpt, readModelOptFile } from "./modelopt.js";
import { UNQUANTIZED } from "./unquantized.js";
import { detectVectorFp8 } from "./vector-fp8.js";

const METHODS: Record<string, (config: Config) => Format> = {
  fp8: (config) => (config.has("weight_block_size") ? blockFp8(config) : autoFp8(config)),
  "compressed-tensors": compressedTensors,
  fbgemm_fp8: fbgemmFp8,
  modelopt: modelOpt,
  modelopt_fp4: modelOpt,
};

/** Until late 2024, llm-compressor wrote the second name. */
const QUANTIZATION_KEYS = ["quantization_config", "compression_config"];

/** Adds the format of a checkpoint whose config.json does not name it. */
export async function withDetectedFormat(config: JsonObject, folder: string): Promise<JsonObject> {
  if (QUANTIZATION_KEYS.some((key) => config[key] != null)) return config;
  const detected = (await readModelOptFile(folder)) ?? (await detectVectorFp8(folder));
  return detected ? { ...config, quantization_config: detected } : config;
}

export function recognizeFormat(config: Config): Format {
  const key = QUANTIZATION_KEYS.find((name) => config.has(name));
  if (!key) return UNQUANTIZED;
  const quantization = config.section(key);
  // Some of ModelOpt's exports name no method.
  const unnamed = quantization.has("quant_algo") || quantization.has("quantization") ? "modelopt" : undefined;
  return quantization.lookUp("quant_method", METHODS, unnamed)(quantization);
}

/** A quantised checkpoint runs in its own format, whichever of them the flag names. */
export function checkMethod(config: Config, method: MethodName): void {
  if (method === "fp8" || recognizeFormat(config).quantized) return;
  throw new UserError(
    `--quantization ${method} needs a quantised checkpoint, and config.json declares none. ` +
      "Make one with `octavo quantize`, or pass --quantization fp8 to quantise while loading.",
  );
}
