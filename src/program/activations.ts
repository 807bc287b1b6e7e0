import type { BufferId, Op, Tensor } from "./ops.js";

/** Until the planner places it, an activation has a buffer of its own, with a negative id. */
function isUnplaced(buffer: BufferId): boolean {
  return buffer < 0;
}

function isTensor(field: unknown): field is Tensor {
  return typeof field === "object" && field !== null && "stride" in field;
}

/** An activation is always a field of the op itself, never of an object inside it. */
function operandsOf(op: Op): Tensor[] {
  return Object.values(op).filter(isTensor);
}

/** One op's view of an activation. */
export interface Use {
  /** The op's index. */
  at: number;
  view: Tensor;
}

/** The uses of each unplaced activation in program order: the first is the op that writes it. */
export function listUses(ops: readonly Op[]): Use[][] {
  const uses = new Map<BufferId, Use[]>();
  ops.forEach((op, at) => {
    for (const view of operandsOf(op)) {
      if (!isUnplaced(view.buffer)) continue;
      const earlier = uses.get(view.buffer);
      if (earlier) earlier.push({ at, view });
      else uses.set(view.buffer, [{ at, view }]);
    }
  });
  return [...uses.values()];
}
