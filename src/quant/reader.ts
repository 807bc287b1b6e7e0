import type { Checkpoint } from "../checkpoint/checkpoint.js";
import { FLOAT_TYPES, readFloats, type StoredTensor } from "../checkpoint/stored-tensor.js";
import { UserError } from "../errors.js";
import { type Format, FP8_MAX, type Fp8Storage } from "./format.js";
import { type Fp8Scales, type LinearShape, readFp8Scales, scaleGrid, storedShape } from "./scales.js";

/** One module of the checkpoint, checked against its shape. The weight itself has not been read. */
export interface StoredLinear extends LinearShape {
  weight: StoredTensor;
  /** Present exactly when the weight is FP8. */
  scales?: Fp8Scales;
  bias?: Float32Array;
}

/** Dummy codes fill E4M3's range as real ones do, and dummy activations stay inside their static scale. */
const DUMMY_CODE_DEVIATION = 120;
const DUMMY_INPUT_SCALE = 32 / FP8_MAX;

/** Reads modules by name, whatever their format. Dummy weights are sized to keep a unit input at unit size. */
export class ModuleReader {
  constructor(
    readonly checkpoint: Checkpoint,
    private readonly format: Format,
  ) {}

  /** Whether the module has a weight. */
  has(module: string): boolean {
    return this.checkpoint.has(`${module}.weight`);
  }

  normWeight(module: string, length: number): Float32Array {
    return this.vector(`${module}.weight`, length, 1);
  }

  bias(module: string, length: number): Float32Array {
    return this.vector(`${module}.bias`, length, 0);
  }

  /** An embedding table, which no format quantises. */
  table(module: string, shape: LinearShape): StoredLinear {
    this.suggestPlain(module, shape);
    return { ...shape, weight: this.checkpoint.take(`${module}.weight`, FLOAT_TYPES, storedShape(shape)) };
  }

  /** A head of its own, which formats may quantise and seldom do. */
  head(module: string, shape: LinearShape): StoredLinear {
    this.suggestPlain(module, shape);
    return this.read(module, shape);
  }

  linear(module: string, shape: LinearShape, hasBias: boolean): StoredLinear {
    if (this.format.fp8) this.suggestFp8(module, shape, this.format.fp8);
    else this.suggestPlain(module, shape);
    return { ...this.read(module, shape), bias: hasBias ? this.bias(module, shape.rows) : undefined };
  }

  private read(module: string, shape: LinearShape): StoredLinear {
    const weight = this.checkpoint.take(`${module}.weight`, [...FLOAT_TYPES, "F8_E4M3"], storedShape(shape));
    if (weight.dtype !== "F8_E4M3") return { ...shape, weight };
    if (!this.format.fp8) {
      throw new UserError(
        `Tensor ${weight.name} is FP8, but config.json has no quantization_config to name its format`,
      );
    }
    return { ...shape, weight, scales: readFp8Scales(this.checkpoint, this.format.fp8, module, shape) };
  }

  vector(name: string, length: number, dummyMean: number): Float32Array {
    this.checkpoint.suggest(name, { dtype: "F32", shape: [length], mean: dummyMean, deviation: 0.05 });
    return readFloats(this.checkpoint.take(name, FLOAT_TYPES, [length]));
  }

  private suggestPlain(module: string, shape: LinearShape): void {
    const deviation = 1 / Math.sqrt(shape.columns);
    this.checkpoint.suggest(`${module}.weight`, { dtype: "BF16", shape: storedShape(shape), mean: 0, deviation });
  }

  private suggestFp8(module: string, shape: LinearShape, storage: Fp8Storage): void {
    const suggestScale = (name: string, dimensions: number[], mean: number): void =>
      this.checkpoint.suggest(`${module}.${name}`, { dtype: "F32", shape: dimensions, mean, deviation: mean / 10 });
    const codes = { dtype: "F8_E4M3", shape: storedShape(shape), mean: 0, deviation: DUMMY_CODE_DEVIATION } as const;
    this.checkpoint.suggest(`${module}.weight`, codes);
    const grid = storedShape(scaleGrid(storage.layouts[0], shape));
    suggestScale(storage.weightScaleNames[0], grid, 1 / (DUMMY_CODE_DEVIATION * Math.sqrt(shape.columns)));
    if (storage.staticInput) suggestScale(storage.inputScaleNames[0], [], DUMMY_INPUT_SCALE);
  }
}
