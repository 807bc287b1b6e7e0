import type { Checkpoint } from "../checkpoint/checkpoint.js";
import type { InputQuantization } from "../program/ops.js";
import type { Encoding } from "./format.js";
import { describeTile, readScalarScale, readWeightScales } from "./scales.js";
import { type LinearShape, type StoredLinear, scaleGrid, storedShape, type Tile } from "./stored-linear.js";

export const FP8_MAX = 448;

/** Dummy codes fill E4M3's range as real ones do, and dummy activations stay inside their static scale. */
export const DUMMY_CODES = { dtype: "F8_E4M3", mean: 0, deviation: 120 } as const;
const DUMMY_INPUT_SCALE = 32 / FP8_MAX;

/** How a checkpoint stores the scales of its FP8 modules. */
export interface Fp8Storage {
  /** The last part of the tensor's name, in every spelling. */
  weightScaleNames: readonly string[];
  inputScaleNames?: readonly string[];
  tiles: readonly Tile[];
  /** Every FP8 module must have an input scale. Otherwise those that have one use it. */
  staticInput?: boolean;
  /** What a token's largest value is capped at, when it sets a dynamic scale. */
  inputLimit?: number;
}

export function readFp8Scales(
  checkpoint: Checkpoint,
  storage: Fp8Storage,
  module: string,
  shape: LinearShape,
): Pick<StoredLinear, "scales" | "compression" | "companion" | "input"> {
  const { weightScaleNames, inputScaleNames = [], staticInput, inputLimit: limit } = storage;
  const stored = (spellings: readonly string[]): string | undefined =>
    spellings.find((spelling) => checkpoint.has(`${module}.${spelling}`));
  const weightName = `${module}.${stored(weightScaleNames) ?? weightScaleNames[0]}`;
  const scaling = readWeightScales(checkpoint, weightName, storage.tiles, shape);
  const inputName = stored(inputScaleNames) ?? (staticInput ? inputScaleNames[0] : undefined);
  const input: InputQuantization = inputName
    ? { granularity: "static", scale: readScalarScale(checkpoint, `${module}.${inputName}`) }
    : { granularity: "token", limit };
  return { ...scaling, input };
}

/** `terms` is how many codes of a row are not zero. */
export function suggestFp8Scales(
  checkpoint: Checkpoint,
  { weightScaleNames, inputScaleNames = [], tiles, staticInput }: Fp8Storage,
  module: string,
  shape: LinearShape,
  terms = shape.columns,
): void {
  const suggest = (name: string, dimensions: number[], mean: number): void =>
    checkpoint.suggest(`${module}.${name}`, { dtype: "F32", shape: dimensions, mean, deviation: mean / 10 });
  suggest(weightScaleNames[0], storedShape(scaleGrid(tiles[0], shape)), 1 / (DUMMY_CODES.deviation * Math.sqrt(terms)));
  if (staticInput) suggest(inputScaleNames[0], [], DUMMY_INPUT_SCALE);
}

/** E4M3 codes in `weight`, one for each weight. */
export function fp8Encoding(storage: Fp8Storage): Encoding {
  const tiles = [...new Set(storage.tiles.map(describeTile))].join(" and ");
  return {
    description: `FP8 ${tiles}, ${storage.staticInput ? "static" : "dynamic"} activation scales`,
    read(checkpoint, module, shape): StoredLinear | undefined {
      if (checkpoint.peek(`${module}.weight`)?.dtype !== "F8_E4M3") return undefined;
      const weight = checkpoint.take(`${module}.weight`, ["F8_E4M3"], storedShape(shape));
      return { ...shape, weight, ...readFp8Scales(checkpoint, storage, module, shape) };
    },
    suggest(checkpoint, module, shape): void {
      checkpoint.suggest(`${module}.weight`, { ...DUMMY_CODES, shape: storedShape(shape) });
      suggestFp8Scales(checkpoint, storage, module, shape);
    },
  };
}
