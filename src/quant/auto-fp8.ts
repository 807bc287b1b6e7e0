import type { Config } from "../checkpoint/config.js";
import { type Format, formatOf } from "./format.js";
import { fp8Encoding } from "./fp8.js";
import { TILES } from "./scales.js";

/** One scale a tensor, under AutoFP8's names or transformers'. Despite its name, `weight_scale_inv` multiplies. */
export function autoFp8(config: Config): Format {
  return formatOf(
    fp8Encoding({
      weightScaleNames: ["weight_scale", "weight_scale_inv"],
      inputScaleNames: ["input_scale", "activation_scale"],
      tiles: [TILES.tensor],
      staticInput: config.choice("activation_scheme", ["dynamic", "static"], "dynamic") === "static",
    }),
  );
}
