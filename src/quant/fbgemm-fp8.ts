import type { Config } from "../checkpoint/config.js";
import { type Format, formatOf } from "./format.js";
import { fp8Encoding } from "./fp8.js";
import { TILES } from "./scales.js";

/** Meta's format: a scale for each row. The bound keeps one outlier from flushing the rest of its token to zero. */
export function fbgemmFp8(config: Config): Format {
  const inputLimit = config.positive("activation_scale_ub", 1200);
  return formatOf(fp8Encoding({ weightScaleNames: ["weight_scale"], tiles: [TILES.channel], inputLimit }));
}
