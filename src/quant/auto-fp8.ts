import type { Config } from "../checkpoint/config.js";
import { type Format, fp8Format } from "./format.js";

/** One scale a tensor, under AutoFP8's names or transformers'. Despite its name, `weight_scale_inv` multiplies. */
export function autoFp8(config: Config): Format {
  return fp8Format({
    weightScaleNames: ["weight_scale", "weight_scale_inv"],
    inputScaleNames: ["input_scale", "activation_scale"],
    layouts: ["tensor"],
    staticInput: config.choice("activation_scheme", ["dynamic", "static"], "dynamic") === "static",
  });
}
