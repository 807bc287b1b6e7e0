import { listUses } from "./activations.js";
import type { BufferId, Op, Tensor } from "./ops.js";
import { BUFFER_ALIGNMENT, roundUp, tensorBytes } from "./tensors.js";

export interface ArenaPlan {
  bytes: number;
  /** Points the ops' activations into the arena. Changes the ops in place. */
  place(arena: BufferId): void;
}

interface Placement {
  start: number;
  end: number;
  /** The index of the last op that uses it. */
  lastUse: number;
}

/** `live` is sorted by address. */
function firstGap(live: readonly Placement[], bytes: number): number {
  let start = 0;
  for (const placement of live) {
    if (placement.start - start >= bytes) break;
    start = placement.end;
  }
  return start;
}

/** Activations share memory unless both are live at some op, so an op's operands never overlap. */
export function planArena(ops: readonly Op[]): ArenaPlan {
  const offsets = new Map<Tensor, number>();
  let live: Placement[] = [];
  let bytes = 0;
  for (const uses of listUses(ops)) {
    const size = roundUp(tensorBytes(uses[0].view), BUFFER_ALIGNMENT);
    live = live.filter((placement) => placement.lastUse >= uses[0].at).sort((a, b) => a.start - b.start);
    const start = firstGap(live, size);
    live.push({ start, end: start + size, lastUse: uses[uses.length - 1].at });
    bytes = Math.max(bytes, start + size);
    for (const { view } of uses) offsets.set(view, start + view.offset);
  }
  return {
    bytes,
    place(arena: BufferId): void {
      for (const [view, offset] of offsets) Object.assign(view, { buffer: arena, offset });
    },
  };
}
