import { lengthOf, type Range, span } from "../checkpoint/range.js";
import { UserError } from "../errors.js";
import { MATRIX_ROW_MULTIPLE, ROW_GROUP, SCALE_COLUMNS, type WeightScales } from "../program/ops.js";
import { roundUp } from "../program/tensors.js";
import { type Scales, type StoredLinear, scaleGrid } from "./stored-linear.js";

/** Some rows of a stored linear, and where they land. */
export interface Piece {
  source: StoredLinear;
  rows: Range;
  /** A multiple of ROW_GROUP. */
  targetRow: number;
}

export function wholePiece(source: StoredLinear, targetRow = 0): Piece {
  return { source, rows: span(0, source.rows), targetRow };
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

export function granularityOf({ tile }: Scales): WeightScales["granularity"] {
  if (tile.columns === Infinity) return "row";
  return tile.rows % ROW_GROUP === 0 ? "block" : "vector";
}

/** A matrix starts where a run of columns with one scale does, so a shard that starts inside one gets zeros in front. */
export function leadingZeros({ scales, companion }: StoredLinear, columns: Range): number {
  return columns.start % (scales && granularityOf(scales) !== "row" ? SCALE_COLUMNS : (companion?.span ?? 1));
}

export function paddedShape(layout: MatrixLayout): { rows: number; columns: number } {
  const columns = leadingZeros(layout.pieces[0].source, layout.columns) + lengthOf(layout.columns);
  return { rows: roundUp(layout.rows, MATRIX_ROW_MULTIPLE), columns: roundUp(columns, ROW_GROUP) };
}

export function groupSpacing(layout: MatrixLayout): number {
  return layout.interleaved ? 2 * ROW_GROUP : ROW_GROUP;
}

/** Where a piece's row lands, counted from the piece's first. */
function targetOf(layout: MatrixLayout, { targetRow }: Piece, row: number): number {
  return targetRow + Math.floor(row / ROW_GROUP) * groupSpacing(layout) + (row % ROW_GROUP);
}

/** Arranges a value for each row of each source as those rows are arranged. */
function gatherRows(layout: MatrixLayout, valueAt: (source: StoredLinear, row: number) => number): Float32Array {
  const values = new Float32Array(paddedShape(layout).rows);
  for (const piece of layout.pieces) {
    const { source, rows } = piece;
    for (let row = 0; row < lengthOf(rows); row++)
      values[targetOf(layout, piece, row)] = valueAt(source, rows.start + row);
  }
  return values;
}

export function gatherBias(layout: MatrixLayout): Float32Array | undefined {
  if (!layout.pieces.some((piece) => piece.source.bias)) return undefined;
  return gatherRows(layout, (source, row) => source.bias?.[row] ?? 0);
}

/** A scale for each row keeps per-tensor scales exact where fused modules each have their own. */
export function gatherRowScales(layout: MatrixLayout): Float32Array {
  return gatherRows(layout, (source, row) => {
    const { tile, values } = source.scales as Scales;
    return values[Math.floor(row / tile.rows)];
  });
}

/**
 * Repeats scales onto the op's grid of blocks or vectors, so that a piece may start or end inside a tile.
 * The result has `rows` rows.
 */
export function gatherGridScales(layout: MatrixLayout, vectors: boolean): { values: Float32Array; rows: number } {
  const shape = paddedShape(layout);
  const across = Math.ceil(shape.columns / SCALE_COLUMNS);
  // A row of the grid holds `lanes` scales for each run of columns, and each of those serves `height` rows.
  const [height, lanes] = vectors ? [1, MATRIX_ROW_MULTIPLE] : [ROW_GROUP, 1];
  const values = new Float32Array((shape.rows / height) * across);
  const firstRun = Math.floor(layout.columns.start / SCALE_COLUMNS);
  for (const piece of layout.pieces) {
    const { source, rows } = piece;
    if (lengthOf(rows) > 0 && rows.start % height !== 0) {
      throw new UserError(
        `Tensor ${source.weight.name} has block scales, so its parts must start on multiples of ${ROW_GROUP} rows`,
      );
    }
    const { tile, values: stored } = source.scales as Scales;
    const storedAcross = scaleGrid(tile, source).columns;
    const cells = Int32Array.from({ length: across }, (_, run) => ((firstRun + run) * SCALE_COLUMNS) / tile.columns);
    for (let row = 0; row < lengthOf(rows); row += height) {
      const from = Math.floor((rows.start + row) / tile.rows) * storedAcross;
      const target = Math.floor(targetOf(layout, piece, row) / height);
      const to = (target - (target % lanes)) * across + (target % lanes);
      for (let run = 0; run < across; run++) values[to + run * lanes] = stored[from + cells[run]];
    }
  }
  return { values, rows: shape.rows / (height * lanes) };
}
