/** What passes between the pool and a grammar thread. */

import type { MaskMemory } from "../engine/mask-channel.js";
import type { StopRules } from "./compiler.js";
import type { Grammar } from "./grammar.js";
import type { TokenTable } from "./token-table.js";

export interface WorkerData {
  table: TokenTable;
  /** As `Pulse` describes. */
  pulse: Int32Array;
}

export const Pulse = {
  /** Counts masks. */
  masks: 0,
  /** The id of the sequence whose mask is being computed, or 0. */
  sequence: 1,
} as const;

export interface CompileTask {
  key: string;
  grammar: Grammar;
  /** A grammar that leaves the cache. */
  evicted?: string;
}

export interface Refusal {
  problem: string;
  field?: string;
  /** The thread should be replaced. */
  damaged: boolean;
}

export interface FollowTask extends StopRules {
  id: number;
  key: string;
  memory: MaskMemory;
  /** Once its word is set, the task ends at the next token, for another thread to take over. */
  recall?: Int32Array;
}
