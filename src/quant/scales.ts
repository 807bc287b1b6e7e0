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
  /** One scale for each row; or with blocks, a row-major grid of them. */
  values: Float32Array;
  /** The activations' scale, if it is static. */
  input?: number;
}

export function storedShape({ rows, columns, transposed }: LinearShape): number[] {
  return transposed ? [columns, rows] : [rows, columns];
}

/** Scales are stored the same way round as their weights. */
export function scaleGrid(layout: ScaleLayout, shape: LinearShape): LinearShape {
  if (layout !== "block") return { ...shape, rows: layout === "channel" ? shape.rows : 1, columns: 1 };
  return { ...shape, rows: Math.ceil(shape.rows / BLOCK_EDGE), columns: Math.ceil(shape.columns / BLOCK_EDGE) };
}

/** A scale for each row keeps per-tensor scales exact where fused modules each have their own. */
function byRow(stored: Float32Array, layout: ScaleLayout, shape: LinearShape): Float32Array {
  if (layout === "tensor") return new Float32Array(shape.rows).fill(stored[0]);
  if (!shape.transposed) return stored;
  const { rows, columns } = scaleGrid(layout, shape);
  return stored.map((_, index) => stored[(index % columns) * rows + Math.floor(index / columns)]);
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
  const [weightNames, inputNames] = [storage.weightScaleNames, storage.inputScaleNames].map((spellings) =>
    spellings.map((spelling) => `${module}.${spelling}`),
  );
  const present = (name: string): boolean => checkpoint.has(name);

  const tensor = checkpoint.take(weightNames.find(present) ?? weightNames[0], SCALE_TYPES);
  const shapes = storage.layouts.map((layout) => storedShape(scaleGrid(layout, shape)));
  const layout = storage.layouts.find((_, index) => sameLongAxes(shapes[index], tensor.shape));
  if (!layout) throw wrongShape(tensor, shapes);
  const values = readFloats(tensor);
  if (!values.every(Number.isFinite)) throw new UserError(`Scale ${tensor.name} holds NaN or infinity`);

  const inputName = inputNames.find(present) ?? (storage.staticInput ? inputNames[0] : undefined);
  return {
    layout,
    values: byRow(values, layout, shape),
    input: inputName ? readScalarScale(checkpoint, inputName) : undefined,
  };
}
