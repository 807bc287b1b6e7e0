import { DTYPE_BYTES, type Op, type Tensor } from "../program/ops.js";

const MEBIBYTE = 2 ** 20;
const DELTA_CHUNK_ROWS = 64;

const copyOf = ({ rows, columns, dtype }: Tensor): number => rows * columns * DTYPE_BYTES[dtype];

function scratchOf(op: Op): number {
  switch (op.op) {
    // The input, quantised.
    case "linear":
      return op.input.rows * op.input.columns;
    // A prompt's keys and values, expanded.
    case "latentAttention":
      return Math.min(32 * op.heads, 640) * MEBIBYTE;
    // A token's row, for each expert that it takes.
    case "experts": {
      const picks = Math.min(op.routing.chosen, op.routedCount) + Number(op.shared);
      return op.input.rows * picks * (2 * op.input.columns + op.down.weight.columns);
    }
    // For each row and head, four vectors and the row of its chunk's attention.
    case "delta":
      return op.output.rows * op.heads * (4 * op.headSize + DELTA_CHUNK_ROWS) * DTYPE_BYTES.bf16;
    case "allGather":
      return copyOf(op.output);
    case "sample":
      return copyOf(op.logits);
    default:
      return 0;
  }
}

/** Roughly the large scratch buffers that the CUDA kernels take for these ops. Ops of a kind share theirs. */
export function estimateScratch(ops: readonly Op[]): number {
  const byKind = new Map<Op["op"], number>();
  for (const op of ops) byKind.set(op.op, Math.max(byKind.get(op.op) ?? 0, scratchOf(op)));
  return [...byKind.values()].reduce((sum, bytes) => sum + bytes, 0);
}
