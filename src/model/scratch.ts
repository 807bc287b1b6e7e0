import type { Op } from "../program/ops.js";

const MEBIBYTE = 2 ** 20;

/** Experts copy a token's row for each expert that it takes. Latent attention expands a prompt's keys and values. */
function scratchOf(op: Op): number {
  if (op.op === "latentAttention") return Math.min(32 * op.heads, 640) * MEBIBYTE;
  if (op.op !== "experts") return 0;
  const picks = Math.min(op.routing.chosen, op.routedCount) + Number(op.shared);
  return op.input.rows * picks * (2 * op.input.columns + op.down.weight.columns);
}

/** Roughly the large scratch buffers that the CUDA kernels take for these ops. Ops of a kind share theirs. */
export function estimateScratch(ops: readonly Op[]): number {
  const byKind = new Map<Op["op"], number>();
  for (const op of ops) byKind.set(op.op, Math.max(byKind.get(op.op) ?? 0, scratchOf(op)));
  return [...byKind.values()].reduce((sum, bytes) => sum + bytes, 0);
}
