import { inspect } from "node:util";
import { UserError } from "../errors.js";

/** JSON schemas of the settings that a request or generation_config.json may give. Devices hold them as f32. */
export const SAMPLING_RANGES = {
  temperature: { type: "number", minimum: 0, maximum: 100 },
  top_p: { type: "number", minimum: 0, maximum: 1 },
  top_k: { type: "integer", minimum: -1 },
  min_p: { type: "number", minimum: 0, maximum: 1 },
  repetition_penalty: { type: "number", minimum: 0.01, maximum: 100 },
} as const;

export type SamplingDefaults = Record<keyof typeof SAMPLING_RANGES, number> & { max_new_tokens?: number };

export const DEFAULT_RANGES: Record<keyof SamplingDefaults, { type: string; minimum: number; maximum?: number }> = {
  ...SAMPLING_RANGES,
  max_new_tokens: { type: "integer", minimum: 1 },
};

/** As in vLLM, `do_sample` is not read, and a setting that the file leaves out is neutral. */
export function readSamplingDefaults(generationConfig: Record<string, unknown>, source: string): SamplingDefaults {
  const defaults: SamplingDefaults = { temperature: 1, top_p: 1, top_k: 0, min_p: 0, repetition_penalty: 1 };
  for (const name of Object.keys(DEFAULT_RANGES) as (keyof SamplingDefaults)[]) {
    const value = generationConfig[name];
    if (value === undefined || value === null) continue;
    const { type, minimum, maximum = Number.MAX_SAFE_INTEGER } = DEFAULT_RANGES[name];
    const inRange = typeof value === "number" && value >= minimum && value <= maximum;
    if (!inRange || (type === "integer" && !Number.isInteger(value))) {
      throw new UserError(`${source}: ${name} is ${inspect(value)}, not a valid ${type} from ${minimum} to ${maximum}`);
    }
    defaults[name] = value;
  }
  return defaults;
}
