import { listUses } from "./activations.js";
import type { Op } from "./ops.js";

/**
 * Where a linear that quantises with a static scale is an activation's only reader, has the op that writes the
 * activation round it to FP8 instead, which saves a pass over it. Changes the ops in place.
 */
export function fuseStaticQuantization(ops: readonly Op[]): void {
  for (const uses of listUses(ops)) {
    if (uses.length !== 2) continue;
    const [writer, reader] = uses.map((use) => ops[use.at]);
    if (reader.op !== "linear" || reader.input !== uses[1].view) continue;
    if (reader.norm || reader.quantize?.granularity !== "static") continue;
    // A residual has the type of the output that it is added to.
    if (writer.op !== "attention" && (writer.op !== "linear" || writer.residual)) continue;
    writer.outputScale = reader.quantize.scale;
    for (const { view } of uses) view.dtype = "f8";
  }
}
