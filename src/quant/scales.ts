import { type Checkpoint, wrongShape } from "../checkpoint/checkpoint.js";
import { elementCount, FLOAT_TYPES, readFloats } from "../checkpoint/stored-tensor.js";
import { UserError } from "../errors.js";
import { BLOCK_EDGE, type Fp8Storage, type ScaleLayout } from "./format.js";

const SCALE_TYPES = [...FLOAT_TYPES, "F8_E8M0"] as const;

/** A linear's shape. GPT-2 stores its matrices transposed, as [columns, rows]. */
export interface LinearShape {
  rows: number;
  columns: number;
  transposed?: boolean;
}

export interface Fp8Scales {
  layout: ScaleLayout;
  /** The scale of one weight. */
  at(row: number, column: number): number;
  /** The activations' scale, if it is static. */
  input?: number;
}

/** The rows and columns that share a scale. */
function tileOf(layout: ScaleLayout, { rows, columns }: LinearShape): [number, number] {
  if (layout === "block") return [BLOCK_EDGE, BLOCK_EDGE];
  return [layout === "channel" ? 1 : rows, columns];
}

export function storedShape({ rows, columns, transposed }: LinearShape): number[] {
  return transposed ? [columns, rows] : [rows, columns];
}

/** Scales are stored the same way round as their weights. */
export function scaleGrid(layout: ScaleLayout, shape: LinearShape): LinearShape {
  const [height, width] = tileOf(layout, shape);
  return { ...shape, rows: Math.ceil(shape.rows / height), columns: Math.ceil(shape.columns / width) };
}

/** Writers differ on axes of length 1: a scalar is [], [1] or [1, 1]. */
function sameLongAxes(a: readonly number[], b: readonly number[]): boolean {
  return String(a.filter((size) => size !== 1)) === String(b.filter((size) => size !== 1));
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

export function readFp8Scales(
  checkpoint: Checkpoint,
  storage: Fp8Storage,
  module: string,
  shape: LinearShape,
): Fp8Scales {
  const find = (spellings: readonly string[]): string =>
    `${module}.${spellings.find((spelling) => checkpoint.has(`${module}.${spelling}`)) ?? spellings[0]}`;

  const tensor = checkpoint.take(find(storage.weightScaleNames), SCALE_TYPES);
  const shapes = storage.layouts.map((layout) => storedShape(scaleGrid(layout, shape)));
  const layout = storage.layouts.find((_, index) => sameLongAxes(shapes[index], tensor.shape));
  if (!layout) throw wrongShape(tensor, shapes);
  const values = readFloats(tensor);
  if (!values.every(Number.isFinite)) throw new UserError(`Scale ${tensor.name} holds NaN or infinity`);

  const [height, width] = tileOf(layout, shape);
  const grid = scaleGrid(layout, shape);
  const [down, across] = shape.transposed ? [1, grid.rows] : [grid.columns, 1];
  const inputName = find(storage.inputScaleNames);
  return {
    layout,
    at: (row, column) => values[Math.floor(row / height) * down + Math.floor(column / width) * across],
    input: storage.staticInput || checkpoint.has(inputName) ? readScalarScale(checkpoint, inputName) : undefined,
  };
}
