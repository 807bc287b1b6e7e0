import { computedTensor } from "../checkpoint/computed-tensor.js";
import { lengthOf, type Range } from "../checkpoint/range.js";
import { readWholeRows, type StoredTensor, widen } from "../checkpoint/stored-tensor.js";
import { F8_GROUP_COLUMNS, SCALE_COLUMNS } from "../program/ops.js";
import { type LinearShape, type Plane, scaleGrid, storedShape, type Tile } from "./stored-linear.js";

/** Whether scales change too often along a row for the op's grid, but not for a matrix that holds its own. */
export function isGrouped({ columns }: Tile, { transposed }: LinearShape): boolean {
  return columns % F8_GROUP_COLUMNS === 0 && columns % SCALE_COLUMNS !== 0 && !transposed;
}

/** A scale for each group of each row. They can be an eighth of the model, so they are read with their weights. */
export function groupScalesOf(stored: StoredTensor, tile: Tile, shape: LinearShape): Plane {
  const grid = { ...stored, shape: storedShape(scaleGrid(tile, shape)) };
  const groups = Math.ceil(shape.columns / F8_GROUP_COLUMNS);
  const cells = new Int32Array(groups).map((_, group) => (group * F8_GROUP_COLUMNS) / tile.columns);
  const scalesOf = (rows: Range): Float32Array => {
    const start = Math.floor(rows.start / tile.rows);
    const values = widen(grid.dtype, readWholeRows(grid, { start, end: Math.ceil(rows.end / tile.rows) }));
    if (tile.rows === 1 && tile.columns === F8_GROUP_COLUMNS) return values;
    const repeated = new Float32Array(lengthOf(rows) * groups);
    for (let row = rows.start, at = 0; row < rows.end; row++) {
      const first = (Math.floor(row / tile.rows) - start) * grid.shape[1];
      for (let group = 0; group < groups; group++) repeated[at++] = values[first + cells[group]];
    }
    return repeated;
  };
  return { tensor: computedTensor(stored.name, "F32", [shape.rows, groups], scalesOf), span: F8_GROUP_COLUMNS };
}
