import { lengthOf, type Range } from "../checkpoint/range.js";
import { UserError } from "../errors.js";
import { MATRIX_ROW_MULTIPLE, ROW_GROUP, SCALE_COLUMNS } from "../program/ops.js";
import { roundUp } from "../program/tensors.js";
import type { StoredLinear } from "./reader.js";
import type { Fp8Scales } from "./scales.js";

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

/** Visits each run of up to ROW_GROUP source rows, with the matrix row that it starts at. */
function forEachGroup(layout: MatrixLayout, visit: (source: StoredLinear, rows: Range, target: number) => void): void {
  for (const { source, rows, targetRow } of layout.pieces) {
    for (let start = rows.start, target = targetRow; start < rows.end; start += ROW_GROUP) {
      visit(source, { start, end: Math.min(start + ROW_GROUP, rows.end) }, target);
      target += groupSpacing(layout);
    }
  }
}

function gatherRows(layout: MatrixLayout, valueAt: (source: StoredLinear, row: number) => number): Float32Array {
  const values = new Float32Array(paddedShape(layout).rows);
  forEachGroup(layout, (source, rows, target) => {
    for (let row = rows.start; row < rows.end; row++) values[target + row - rows.start] = valueAt(source, row);
  });
  return values;
}

export function gatherBias(layout: MatrixLayout): Float32Array | undefined {
  if (!layout.pieces.some((piece) => piece.source.bias)) return undefined;
  return gatherRows(layout, (source, row) => source.bias?.[row] ?? 0);
}

/** A scale for each row is exact even where fused modules each have their own. */
export function gatherRowScales(layout: MatrixLayout): Float32Array {
  return gatherRows(layout, (source, row) => (source.scales as Fp8Scales).at(row, 0));
}

/** Repeats block scales onto a grid of ROW_GROUP rows, so that a piece may start or end inside a block. */
export function gatherBlockScales(layout: MatrixLayout): Float32Array {
  const shape = paddedShape(layout);
  const across = Math.ceil(shape.columns / SCALE_COLUMNS);
  const values = new Float32Array((shape.rows / ROW_GROUP) * across);
  forEachGroup(layout, ({ weight, scales }, rows, target) => {
    if (rows.start % ROW_GROUP !== 0) {
      throw new UserError(
        `Tensor ${weight.name} has block scales, so its parts must start on multiples of ${ROW_GROUP} rows`,
      );
    }
    for (let block = 0; block < across; block++) {
      const column = layout.columns.start + block * SCALE_COLUMNS;
      values[(target / ROW_GROUP) * across + block] = (scales as Fp8Scales).at(rows.start, column);
    }
  });
  return values;
}
