import { Command, Option } from "commander";
import type { QuantizeOptions } from "../quantize/quantize.js";
import type { TargetName } from "../quantize/targets.js";
import { choice, integerFrom } from "./values.js";

const FORMATS: TargetName[] = ["fp8-tensor", "fp8-channel", "fp8-block", "fp8-vector", "nvfp4"];

export function quantizeCommand(): Command {
  return new Command("quantize")
    .description("write a quantised copy of a 16-bit or 32-bit checkpoint")
    .argument("<in>", "a folder, a hub id or a name from the catalogue")
    .argument("<out>", "a folder that does not exist yet")
    .addOption(new Option("--format <format>", "how to store the linears").choices(FORMATS).makeOptionMandatory())
    .addOption(new Option("--sparse <pattern>", "prune first, which costs much quality").choices(["2:4"]))
    .option("--calibration <file>", "text or JSONL from which to set static activation scales and KV scales")
    .option("--eval <file>", "text or JSONL on which to print the perplexity before and after")
    .option("--max-tokens <count>", "how much of each of those files to use", integerFrom(2, 2 ** 24), 32_768)
    .addOption(choice("--device <kind>", "where to calibrate and evaluate", ["auto", "cpu", "cuda"]))
    .option("--threads <count>", "CPU threads (default: the available cores)", integerFrom(1, 1024))
    .option("--revision <name>", "the hub's branch, tag or commit")
    .option("--download-dir <folder>", "in place of the Hugging Face cache")
    .action(async (input: string, output: string, options: QuantizeOptions) =>
      (await import("../quantize/quantize.js")).quantize(input, output, options),
    );
}
