/**
 * Preloaded into a server with `node --import`, this takes each row-parallel bias out of its GEMM and adds it in a
 * pass of its own, so that `octavo bench serve` can measure what the fusion saves.
 */

import { isMainThread } from "node:worker_threads";
import { type CompileOptions, loadAddon, type ProgramId } from "../program/addon.js";
import type { Op } from "../program/ops.js";

function separateBias(op: Op): Op[] {
  if (op.op !== "linear" || !op.bias || !op.residual) return [op];
  if (op.gain !== 1) throw new Error("A bias that is multiplied by a gain cannot have a pass of its own");
  return [
    { ...op, bias: undefined },
    { op: "addBias", tensor: op.output, bias: op.bias },
  ];
}

if (!isMainThread) {
  const addon = loadAddon();
  addon.Device = class extends addon.Device {
    override compile(ops: readonly Op[], options: CompileOptions): ProgramId {
      return super.compile(ops.flatMap(separateBias), options);
    }
  };
}
