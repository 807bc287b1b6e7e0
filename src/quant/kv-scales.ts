import type { Checkpoint } from "../checkpoint/checkpoint.js";
import { readScalarScale } from "./scales.js";

/** The names of the key scale and the value scale, under an attention module. */
const SPELLINGS = [
  ["k_scale", "v_scale"],
  ["kv_scale", "kv_scale"],
  ["attn.k_scale", "attn.v_scale"],
  ["k_proj.k_scale", "v_proj.v_scale"],
  ["k_proj.output_scale", "v_proj.output_scale"],
];

/** These matter only to an FP8 cache, and the query and probability scales beside them never do. */
export const ATTENTION_SCALE_NAMES = /\.((k|v|kv|q|prob)_scale|[qkv]_proj\.output_scale)$/;

/** An FP8 cache holds key / keyScale and value / valueScale. */
export interface KvScales {
  keyScale: number;
  valueScale: number;
  /** The spelling that they were found under. */
  origin?: string;
}

export const UNIT_KV_SCALES: KvScales = { keyScale: 1, valueScale: 1 };

export function readKvScales(checkpoint: Checkpoint, attention: string): KvScales {
  const names = SPELLINGS.find((pair) => pair.some((name) => checkpoint.has(`${attention}.${name}`)));
  if (!names) return UNIT_KV_SCALES;
  const [keyScale, valueScale] = names.map((name) => readScalarScale(checkpoint, `${attention}.${name}`));
  return { keyScale, valueScale, origin: [...new Set(names)].join(" and ") };
}

/** For the log. */
export function describeKvScales(layers: readonly KvScales[]): string {
  const origins = layers.flatMap((layer) => layer.origin ?? []);
  if (origins.length === 0) return `The checkpoint has no KV scales: the FP8 KV cache uses 1, and clips beyond ±448`;
  const rest = origins.length < layers.length ? "; the others use 1" : "";
  const spellings = [...new Set(origins)].join(", ");
  return `The FP8 KV cache uses the checkpoint's ${spellings} in ${origins.length} of ${layers.length} layers${rest}`;
}
