import { type Range, span } from "../checkpoint/range.js";
import { UserError } from "../errors.js";
import { MATRIX_ROW_MULTIPLE, ROW_GROUP, SCALE_COLUMNS } from "../program/ops.js";
import { roundUp } from "../program/tensors.js";
import type { RankGroup } from "./shard.js";

/** As even as cuts on multiples of the first of `units` allow, among those that leave no rank empty. */
function split(what: string, length: number, units: readonly number[], { rank, size }: RankGroup): Range {
  const unit = units.find((candidate) => Math.ceil(length / candidate) >= size);
  if (!unit) throw new UserError(`The model's ${length} ${what} cannot be split over ${size} ranks`);
  const cut = (index: number): number => Math.min(Math.floor((index * Math.ceil(length / unit)) / size) * unit, length);
  return { start: cut(rank), end: cut(rank + 1) };
}

export interface HeadSplit {
  queries: Range;
  /** The KV heads that those queries read. Neighbouring ranks may hold the same one. */
  keys: Range;
  groupSize: number;
  /** How far into its group the first query head is. */
  groupOffset: number;
}

export function splitHeads(heads: number, kvHeads: number, group: RankGroup): HeadSplit {
  const groupSize = heads / kvHeads;
  const queries = split("attention heads", heads, [groupSize, 1], group);
  const keys = { start: Math.floor(queries.start / groupSize), end: Math.ceil(queries.end / groupSize) };
  return { queries, keys, groupSize, groupOffset: queries.start % groupSize };
}

export function splitMlp(width: number, group: RankGroup): Range {
  return split("MLP channels", width, [SCALE_COLUMNS, MATRIX_ROW_MULTIPLE, ROW_GROUP], group);
}

export function splitExperts(experts: number, group: RankGroup): Range {
  return split("experts", experts, [1], group);
}

/** An all-gather needs equal shards, so the last ranks' shards run past the vocabulary's end. */
export function splitVocabulary(vocabulary: number, { rank, size }: RankGroup): Range {
  const rows = roundUp(Math.ceil(vocabulary / size), MATRIX_ROW_MULTIPLE);
  return span(rank * rows, rows);
}
