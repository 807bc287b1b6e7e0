import type { Norm } from "../program/ops.js";
import type { Shard } from "./shard.js";

// A norm is no op of its own: the linear or attention op that follows it applies it. Every rank holds all of it.

/** Some families store a weight as its difference from an `offset` of 1. */
export function rmsNorm({ modules, memory }: Shard, module: string, width: number, epsilon: number, offset = 0): Norm {
  const stored = modules.vector(`${module}.weight`, width, 1 - offset);
  return { kind: "rms", weight: memory.floats(stored.map((weight) => offset + weight)), epsilon };
}

export function layerNorm(shard: Shard, module: string, width: number, epsilon: number): Norm {
  const bias = shard.memory.floats(shard.modules.bias(module, width));
  return { ...rmsNorm(shard, module, width, epsilon), kind: "layer", bias };
}
