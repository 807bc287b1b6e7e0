import type { StoredType } from "../checkpoint/stored-tensor.js";
import type { DType } from "../program/ops.js";
import type { Format } from "./format.js";
import { deviceType } from "./transfer.js";

export const UNQUANTIZED: Format = { description: "unquantised", quantized: false, encodings: [] };

export interface Precision {
  /** Of activations, and of weights that are not quantised. */
  dtype: "bf16" | "f32";
  /** Quantise linears to FP8 while loading, with a scale for each row. */
  quantize: boolean;
  /** As in the model's plan. */
  vectorInputs?: boolean;
}

/** The type in which 16-bit and 32-bit tensors are kept. In an f32 model, widening them would only cost bandwidth. */
export function unquantizedType(stored: readonly StoredType[], { dtype, quantize }: Precision): DType {
  if (quantize) return "f8";
  return dtype === "f32" && stored.every((type) => type === stored[0]) ? deviceType(stored[0]) : dtype;
}
