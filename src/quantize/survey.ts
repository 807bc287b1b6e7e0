/** Which of a checkpoint's tensors are linears. The architecture knows, and shows it by building a shard. */

import { STORED_BYTES, type StoredTensor } from "../checkpoint/stored-tensor.js";
import type { Shard } from "../layers/shard.js";
import type { BufferId } from "../program/ops.js";
import type { LinearShape, StoredLinear } from "../quant/stored-linear.js";

export interface Module extends LinearShape {
  name: string;
  weight: StoredTensor;
}

export function parentOf(name: string): string {
  return name.slice(0, name.lastIndexOf("."));
}

/** Quantised checkpoints keep each expert's projections apart. */
function unstack(stack: string, sources: readonly StoredLinear[]): Module[] {
  const experts = parentOf(stack);
  const projection = stack.slice(experts.length + 1);
  const parts = projection === "gate_up_proj" ? ["gate_proj", "up_proj"] : [projection];
  return sources.flatMap(({ rows: allRows, columns, weight }, expert) =>
    parts.map((part, index) => {
      const rows = allRows / parts.length;
      const position = weight.position + index * rows * columns * STORED_BYTES[weight.dtype];
      return {
        name: `${experts}.${expert}.${part}`,
        rows,
        columns,
        weight: { ...weight, shape: [rows, columns], position },
      };
    }),
  );
}

/** The names of the stored tensors in each matrix of a shard. */
export function tensorsByMatrix({ weights }: Shard): Map<BufferId, Set<string>> {
  const names = new Map<BufferId, Set<string>>();
  for (const { source, target } of weights.transfers) {
    names.set(target.matrix.buffer, (names.get(target.matrix.buffer) ?? new Set<string>()).add(source.weight.name));
  }
  return names;
}

/** The modules to quantise, in groups that servers run as one matrix: query, key and value, or gate and up. */
export function groupModules(shard: Shard): Module[][] {
  const matrixOf = new Map(
    [...tensorsByMatrix(shard)].flatMap(([matrix, names]) => [...names].map((name) => [name, matrix])),
  );
  const modules = [...shard.modules.plainLinears].flatMap(([name, sources]) =>
    Array.isArray(sources) ? unstack(name, sources) : [{ ...sources, name }],
  );
  const groups = new Map<string, Module[]>();
  for (const module of modules) {
    const key = `${parentOf(module.name)} ${matrixOf.get(module.weight.name)}`;
    groups.set(key, [...(groups.get(key) ?? []), module]);
  }
  return [...groups.values()];
}
