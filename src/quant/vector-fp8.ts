import type { Encoding } from "./format.js";
import { fp8Encoding } from "./fp8.js";
import { TILES } from "./scales.js";

const vectors = fp8Encoding({ weightScaleNames: ["weight_scale_inv"], tiles: [TILES.vector] });

/**
 * mistral.rs's format: a flat list of scales, one for each 128 columns of each row. No config declares it, so the list
 * is what tells it from an FP8 checkpoint that has lost its `quantization_config`.
 */
export const VECTOR_FP8: Encoding = {
  ...vectors,
  read: (checkpoint, module, shape) =>
    checkpoint.peek(`${module}.weight_scale_inv`)?.shape.length === 1
      ? vectors.read(checkpoint, module, shape)
      : undefined,
};
