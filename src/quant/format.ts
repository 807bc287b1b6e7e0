/** Which weights share a scale: all of them, each output row, or each block of 128 × 128. */
export type ScaleLayout = "tensor" | "channel" | "block";

export const BLOCK_EDGE = 128;
export const FP8_MAX = 448;

/** How a checkpoint stores the scales of an FP8 module, whose weights are code · scale. */
export interface Fp8Storage {
  /** The last part of the tensor's name, in every spelling. */
  weightScaleNames: readonly string[];
  inputScaleNames: readonly string[];
  /** A module's layout is whichever of these its scale's shape fits. */
  layouts: readonly ScaleLayout[];
  /** Every FP8 module must have an input scale. Otherwise those that have one use it. */
  staticInput: boolean;
}

/** What config.json declares. Whether a given module is quantised follows from its weight's type alone. */
export interface Format {
  description: string;
  fp8?: Fp8Storage;
}

const LAYOUT_WORDS: Record<ScaleLayout, string> = {
  tensor: "per tensor",
  channel: "per channel",
  block: `in ${BLOCK_EDGE}x${BLOCK_EDGE} blocks`,
};

export function fp8Format(fp8: Fp8Storage): Format {
  const layouts = fp8.layouts.map((layout) => LAYOUT_WORDS[layout]).join(" and ");
  return { description: `FP8 ${layouts}, ${fp8.staticInput ? "static" : "dynamic"} activation scales`, fp8 };
}
