import { lengthOf, type Range } from "../checkpoint/range.js";
import { UserError } from "../errors.js";
import { MATRIX_ROW_MULTIPLE, ROW_GROUP, SCALE_COLUMNS } from "../program/ops.js";
import { roundUp } from "../program/tensors.js";
import { BLOCK_EDGE } from "./format.js";
import type { StoredLinear } from "./reader.js";
import { type Fp8Scales, scaleGrid } from "./scales.js";

/** Some rows of a stored linear, and where they land. */
export interface Piece {
  source: StoredLinear;
  rows: Range;
  /** A multiple of ROW_GROUP. */
  targetRow: number;
}

/** How one rank's matrix is put together from the checkpoint. Whatever no piece covers is zero. */
export interface MatrixLayout {
  rows: number;
  pieces: readonly Piece[];
  /** Pieces leave every other row group free, for gate and up rows to alternate. */
  interleaved?: boolean;
  /** The same for every piece. */
  columns: Range;
}

/** Block scales need a matrix to start on a block's edge, so a shard that starts inside one gets zeros in front. */
export function leadingZeros({ scales }: StoredLinear, columns: Range): number {
  return scales?.layout === "block" ? columns.start % SCALE_COLUMNS : 0;
}

export function paddedShape(layout: MatrixLayout): { rows: number; columns: number } {
  const columns = leadingZeros(layout.pieces[0].source, layout.columns) + lengthOf(layout.columns);
  return { rows: roundUp(layout.rows, MATRIX_ROW_MULTIPLE), columns: roundUp(columns, ROW_GROUP) };
}

export function groupSpacing(layout: MatrixLayout): number {
  return layout.interleaved ? 2 * ROW_GROUP : ROW_GROUP;
}

/** Arranges a vector of each source as its rows are arranged. */
function gatherRows(layout: MatrixLayout, vectorOf: (source: StoredLinear) => Float32Array | undefined): Float32Array {
  const values = new Float32Array(paddedShape(layout).rows);
  const spacing = groupSpacing(layout);
  for (const { source, rows, targetRow } of layout.pieces) {
    const vector = vectorOf(source)?.subarray(rows.start, rows.end) ?? [];
    for (let row = 0; row < vector.length; row++) {
      values[targetRow + Math.floor(row / ROW_GROUP) * spacing + (row % ROW_GROUP)] = vector[row];
    }
  }
  return values;
}

export function gatherBias(layout: MatrixLayout): Float32Array | undefined {
  return layout.pieces.some((piece) => piece.source.bias) ? gatherRows(layout, (source) => source.bias) : undefined;
}

export function gatherRowScales(layout: MatrixLayout): Float32Array {
  return gatherRows(layout, (source) => source.scales?.values);
}

/** Repeats block scales onto a grid of ROW_GROUP rows, so that a piece may start or end inside a block. */
export function gatherBlockScales(layout: MatrixLayout): Float32Array {
  const shape = paddedShape(layout);
  const across = Math.ceil(shape.columns / SCALE_COLUMNS);
  const values = new Float32Array((shape.rows / ROW_GROUP) * across);
  const firstBlock = Math.floor(layout.columns.start / BLOCK_EDGE);
  for (const { source, rows, targetRow } of layout.pieces) {
    if (lengthOf(rows) > 0 && rows.start % ROW_GROUP !== 0) {
      throw new UserError(
        `Tensor ${source.weight.name} has block scales, so its parts must start on multiples of ${ROW_GROUP} rows`,
      );
    }
    const stored = (source.scales as Fp8Scales).values;
    const storedAcross = scaleGrid("block", source).columns;
    for (let row = rows.start, target = targetRow; row < rows.end; row += ROW_GROUP, target += groupSpacing(layout)) {
      const from = Math.floor(row / BLOCK_EDGE) * storedAcross + firstBlock;
      const to = Math.floor(target / ROW_GROUP) * across;
      for (let block = 0; block < across; block++) values[to + block] = stored[from + block];
    }
  }
  return values;
}
