/** The `quantization_config` of what is written. */

import type { JsonObject } from "../checkpoint/json.js";
import { VECTOR_FP8 } from "../quant/vector-fp8.js";
import { FP8_ARGUMENTS, type Target } from "./targets.js";

export interface Contents {
  sparse: boolean;
  /** Modules with a matrix that stays as it is. */
  ignored: string[];
  /** After calibration: the modules whose input it could not see. */
  uncalibrated?: string[];
  kvScales: boolean;
}

/** One pattern for all the layers and experts that have a module. */
function patternsFor(modules: readonly string[]): string[] {
  return [...new Set(modules.map((name) => `re:${name.replace(/\.\d+(?=\.)/g, ".\\d+").replaceAll(".", "\\.")}$`))];
}

export function declare({ scheme }: Target, { sparse, ignored, uncalibrated, kvScales }: Contents): JsonObject {
  // A tied head has no tensor, but is a linear all the same.
  const ignore = [...new Set([...ignored, "lm_head"])];
  if (!scheme) return { ...VECTOR_FP8, modules_to_not_convert: ignore };
  const { format, weights, dynamicInput, staticInput } = scheme;
  const group = (targets: string[], input_activations: JsonObject | null): JsonObject => ({
    targets,
    format,
    weights,
    input_activations,
  });
  const calibrated = staticInput && uncalibrated;
  return {
    quant_method: "compressed-tensors",
    format,
    quantization_status: "compressed",
    config_groups: {
      group_0: group(["Linear"], calibrated ? staticInput : dynamicInput),
      ...(calibrated && uncalibrated.length > 0 && { group_1: group(patternsFor(uncalibrated), dynamicInput) }),
    },
    ignore,
    kv_cache_scheme: kvScales ? { ...FP8_ARGUMENTS, strategy: "tensor" } : null,
    ...(sparse && { sparsity_config: { format: "dense", sparsity_structure: "2:4", targets: ["Linear"], ignore } }),
  };
}

/** Leaves the rest of the text alone: written anew, 1.0 would become 1, which transformers refuses for some keys. */
export function withDeclaration(configText: string, declaration: JsonObject): string {
  const entry = `"quantization_config": ${JSON.stringify(declaration, null, 2).replaceAll("\n", "\n  ")}`;
  const body = configText.slice(0, configText.lastIndexOf("}")).trimEnd().replace(/,$/, "");
  return `${body.replaceAll("\r\n", "\n")},\n  ${entry}\n}\n`;
}
