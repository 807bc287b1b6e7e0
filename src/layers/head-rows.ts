import { lengthOf, type Range, span } from "../checkpoint/range.js";
import type { Piece } from "../quant/layout.js";
import type { StoredLinear } from "../quant/stored-linear.js";

/** Where the heads of one kind are stored: from `firstRow` on, a run of them every `pitch` rows. */
export interface HeadRows {
  source: StoredLinear;
  firstRow?: number;
  /** By default there are no gaps. */
  pitch?: number;
  /** Heads in a run. By default, one. */
  run?: number;
}

export function listHeads(heads: Range): number[] {
  return Array.from({ length: lengthOf(heads) }, (_, index) => heads.start + index);
}

/** Sets these heads end to end from `targetRow` on, in as few pieces as can be. */
export function headPieces(stored: HeadRows, heads: readonly number[], headSize: number, targetRow = 0): Piece[] {
  const { source, firstRow = 0, run = 1, pitch = run * headSize } = stored;
  const pieces: Piece[] = [];
  for (const [index, head] of heads.entries()) {
    const rows = span(firstRow + Math.floor(head / run) * pitch + (head % run) * headSize, headSize);
    const last = pieces.at(-1);
    if (last?.rows.end === rows.start) last.rows = { ...last.rows, end: rows.end };
    else pieces.push({ source, rows, targetRow: targetRow + index * headSize });
  }
  return pieces;
}
