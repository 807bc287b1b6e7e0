import { type Checkpoint, sameShape, wrongShape } from "../checkpoint/checkpoint.js";
import { elementCount, FLOAT_TYPES, readFloats } from "../checkpoint/stored-tensor.js";
import { UserError } from "../errors.js";
import { SCALE_COLUMNS } from "../program/ops.js";
import { groupScalesOf, isGrouped } from "./grouped-fp8.js";
import {
  type LinearShape,
  type Scales,
  type StoredLinear,
  scaleGrid,
  storedShape,
  type Tile,
} from "./stored-linear.js";

const SCALE_TYPES = [...FLOAT_TYPES, "F8_E8M0"] as const;

export const TILES = {
  tensor: { rows: Infinity, columns: Infinity },
  channel: { rows: 1, columns: Infinity },
  block: { rows: 128, columns: SCALE_COLUMNS },
  vector: { rows: 1, columns: SCALE_COLUMNS },
} satisfies Record<string, Tile>;

export function describeTile({ rows, columns }: Tile): string {
  if (columns === Infinity) return rows === 1 ? "per channel" : "per tensor";
  return rows === 1 ? `in vectors of ${columns}` : `in ${rows}x${columns} blocks`;
}

export function tensorScale(scale: number): Scales {
  return { tile: TILES.tensor, values: Float32Array.of(scale) };
}

export function transpose<Values extends Float32Array | Uint8Array>(values: Values, rows: number): Values {
  const columns = values.length / rows;
  const result = values.slice() as Values;
  for (let row = 0; row < rows; row++) {
    for (let column = 0; column < columns; column++) result[column * rows + row] = values[row * columns + column];
  }
  return result;
}

/** Writers differ on axes of length 1: a scalar is [], [1] or [1, 1]. */
function sameLongAxes(a: readonly number[], b: readonly number[]): boolean {
  const long = (size: number): boolean => size !== 1;
  return sameShape(a.filter(long), b.filter(long));
}

/** A scale that values are divided by. */
export function readScalarScale(checkpoint: Checkpoint, name: string): number {
  const tensor = checkpoint.take(name, SCALE_TYPES);
  if (elementCount(tensor.shape) !== 1) throw wrongShape(tensor, [[], [1]]);
  const [scale] = readFloats(tensor);
  if (!(scale > 0 && scale < Infinity))
    throw new UserError(`Scale ${name} is ${scale}, but must be finite and above zero`);
  return scale;
}

/** The tile is whichever of `tiles` the tensor's shape fits. Vector scales may also be one flat list, row by row. */
export function readWeightScales(
  checkpoint: Checkpoint,
  name: string,
  tiles: readonly Tile[],
  shape: LinearShape,
): Pick<StoredLinear, "scales" | "compression" | "companion"> {
  const tensor = checkpoint.take(name, SCALE_TYPES);
  const shapes = tiles.map((tile) => storedShape(scaleGrid(tile, shape)));
  const flat = (index: number): boolean =>
    tiles[index].rows === 1 && sameShape(tensor.shape, [elementCount(shapes[index])]);
  const index = shapes.findIndex((grid, at) => sameLongAxes(grid, tensor.shape) || flat(at));
  if (index < 0) throw wrongShape(tensor, shapes);
  const tile = tiles[index];
  if (isGrouped(tile, shape)) {
    return { scales: tensorScale(1), compression: "groupedF8", companion: groupScalesOf(tensor, tile, shape) };
  }
  const values = finiteScales(name, readFloats(tensor));
  return { scales: { tile, values: shape.transposed && !flat(index) ? transpose(values, shapes[index][0]) : values } };
}

export function badScale(name: string, unsigned = false): UserError {
  return new UserError(`Scale ${name} holds NaN or infinity${unsigned ? ", or a negative value" : ""}`);
}

export function finiteScales(name: string, values: Float32Array): Float32Array {
  for (let at = 0; at < values.length; at++) {
    if (!Number.isFinite(values[at])) throw badScale(name);
  }
  return values;
}
