import { join } from "node:path";
import type { Config } from "../checkpoint/config.js";
import { QUANTIZATION_FILE } from "../checkpoint/folder.js";
import { type JsonObject, readOptionalJson } from "../checkpoint/json.js";
import { FP4_GROUP_COLUMNS } from "../program/ops.js";
import { type Encoding, type Format, formatOf } from "./format.js";
import { fp8Encoding } from "./fp8.js";
import { MODELOPT_NVFP4 } from "./nvfp4.js";
import { TILES } from "./scales.js";
import type { Tile } from "./stored-linear.js";
import { UNQUANTIZED } from "./unquantized.js";

function fp8(tiles: Tile[], staticInput = false): Encoding {
  return fp8Encoding({ weightScaleNames: ["weight_scale"], inputScaleNames: ["input_scale"], tiles, staticInput });
}

const ALGORITHMS: Record<string, Encoding[]> = {
  FP8: [fp8([TILES.tensor], true)],
  FP8_PER_CHANNEL_PER_TOKEN: [fp8([TILES.channel])],
  FP8_PB_WO: [fp8([TILES.block])],
  NVFP4: [MODELOPT_NVFP4],
  W4A16_NVFP4: [MODELOPT_NVFP4],
  MIXED_PRECISION: [MODELOPT_NVFP4, fp8([TILES.tensor, TILES.channel, TILES.block])],
};

/** NVIDIA's Model Optimizer. With no `quant_algo`, it has calibrated only the KV cache. */
export function modelOpt(config: Config): Format {
  const settings = config.has("quantization") ? config.section("quantization") : config;
  if (!settings.has("quant_algo")) return UNQUANTIZED;
  const encodings = settings.lookUp("quant_algo", ALGORITHMS);
  if (encodings.length === 1 && encodings[0] === MODELOPT_NVFP4) {
    settings.choice("group_size", [FP4_GROUP_COLUMNS], FP4_GROUP_COLUMNS);
  }
  return formatOf(...encodings);
}

/** Older exports declare their format only in a file of their own. */
export async function readModelOptFile(folder: string): Promise<JsonObject | undefined> {
  const declared = await readOptionalJson(join(folder, QUANTIZATION_FILE));
  return declared && { ...declared, quant_method: "modelopt" };
}
