import type { Config } from "../checkpoint/config.js";
import { checkBlockSize } from "./block-fp8.js";
import { type Format, fp8Format, type ScaleLayout } from "./format.js";

const CONTAINERS = ["float-quantized", "naive-quantized"];

function checkFp8(scheme: Config): void {
  scheme.choice("type", ["float"]);
  scheme.choice("num_bits", [8]);
  scheme.choice("symmetric", [true], true);
}

function readGroup(group: Config): { layout: ScaleLayout; staticInput: boolean } {
  group.choice("format", CONTAINERS, CONTAINERS[0]);
  const weights = group.section("weights");
  checkFp8(weights);
  const layout = weights.choice<ScaleLayout>("strategy", ["tensor", "channel", "block"]);
  if (layout === "block") checkBlockSize(weights, "block_structure");
  if (!group.has("input_activations")) return { layout, staticInput: false };
  const input = group.section("input_activations");
  checkFp8(input);
  return { layout, staticInput: !input.flag("dynamic", false) };
}

/** llm-compressor's format. Its `targets` and `ignore` patterns are not needed: the tensors tell the same. */
export function compressedTensors(config: Config): Format {
  config.choice("format", [...CONTAINERS, "mixed-precision"]);
  config.section("sparsity_config").choice("format", ["dense"], "dense");
  if (config.section("transform_config").keys().length > 0) throw config.error("transform_config", "is not supported");
  const declared = config.section("config_groups");
  const groups = declared.keys().map((name) => readGroup(declared.section(name)));
  if (groups.length === 0) throw config.error("config_groups", "is missing");
  return fp8Format({
    weightScaleNames: ["weight_scale"],
    inputScaleNames: ["input_scale"],
    layouts: [...new Set(groups.map((group) => group.layout))],
    staticInput: groups.every((group) => group.staticInput),
  });
}
