import { UserError } from "../errors.js";
import { LEAST_STATES } from "./recurrence.js";

export interface MemoryRequest {
  /** How many of each would fit if it had all the memory. `states` is Infinity for a model that has none. */
  fit: { blocks: number; states: number };
  /** Blocks that must fit, as far as the fewest states allow. */
  neededBlocks: number;
  sequences: number;
}

/** One to run in, and snapshots near the prompt's end and the reply's. The rest are for drafts and earlier turns. */
const STATES_PER_SEQUENCE = 4;
const SPARE_STATES = 32;
/** A state weighs about as much as the keys and values of a typical conversation. */
const MOST_STATE_SHARE = 0.5;

/** Divides the memory between the KV cache and the recurrent states. */
export function splitMemory({ fit, neededBlocks, sequences }: MemoryRequest): { blocks: number; states: number } {
  if (fit.states === Infinity) return { blocks: fit.blocks, states: 0 };
  if (fit.states < LEAST_STATES) {
    throw new UserError(
      "No memory is left for recurrent state once the model is loaded. " +
        "Make room with --gpu-memory-utilization, --quantization fp8 or more ranks.",
    );
  }
  const share = Math.min(MOST_STATE_SHARE, 1 - neededBlocks / fit.blocks);
  const wanted = STATES_PER_SEQUENCE * sequences + SPARE_STATES;
  const states = Math.max(LEAST_STATES, Math.min(wanted, Math.floor(share * fit.states)));
  return { blocks: Math.floor(fit.blocks * (1 - states / fit.states)), states };
}
