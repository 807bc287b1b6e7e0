import { isJsonObject } from "../../checkpoint/json.js";
import { UserError } from "../../errors.js";

const DIFFERENCES_SHOWN = 4;

/** What the operator calls a setting, by its path in what nodes compare. */
const NAMES: Readonly<Record<string, string>> = {
  version: "Octavo's version",
  tensorRanks: "--tensor-parallel-size",
  stages: "--pipeline-parallel-size",
  device: "--device",
  kernels: "--kernels",
  weights: "the weights' fingerprint",
  drafterWeights: "the drafter's fingerprint",
  dtype: "--dtype",
  quantize: "--quantization",
  vectorInputs: "--block-activation-scales vector",
  kvCache: "--kv-cache-dtype",
  blockSize: "--block-size",
  blockCount: "--num-gpu-blocks-override",
  maxModelLength: "--max-model-len",
  eager: "--enforce-eager",
  expertParallel: "--enable-expert-parallel",
  deterministic: "--deterministic",
  "limits.sequences": "--max-num-seqs",
  "limits.tokens": "--max-num-batched-tokens",
  "source.dummy": "--load-format dummy",
};

/** Folders are each node's own affair, and the other limits follow from the settings above. */
const IGNORED = /(^|\.)folder$|^limits\.(words|outputs|inFlight)$/;

function flatten(value: unknown, path = ""): [path: string, json: string][] {
  if (!isJsonObject(value)) return IGNORED.test(path) ? [] : [[path, JSON.stringify(value)]];
  return Object.entries(value).flatMap(([key, inner]) => flatten(inner, path ? `${path}.${key}` : key));
}

/** Takes each node's settings, in node order, and names the first few that are not node 0's. */
export function requireAgreement(settings: readonly object[]): void {
  const [first, ...others] = settings.map((value) => new Map(flatten(value)));
  for (const [index, other] of others.entries()) {
    const differences = [...new Set([...first.keys(), ...other.keys()])]
      .filter((path) => first.get(path) !== other.get(path))
      .map((path) => {
        const name =
          NAMES[path] ??
          path.replace("source.config.", "config.json's ").replace(/^speculation\./, "--speculative-config's ");
        return `${name} is ${first.get(path) ?? "absent"} on node 0 and ${other.get(path) ?? "absent"} on node ${index + 1}`;
      });
    if (differences.length === 0) continue;
    const rest = differences.length > DIFFERENCES_SHOWN ? "; and more" : "";
    throw new UserError(`The nodes differ: ${differences.slice(0, DIFFERENCES_SHOWN).join("; ")}${rest}.`);
  }
}
