import type { Checkpoint } from "../checkpoint/checkpoint.js";
import { FLOAT_TYPES, readFloats, STORED_BYTES } from "../checkpoint/stored-tensor.js";
import { UserError } from "../errors.js";
import { dequantized } from "./dequantize.js";
import type { Format } from "./format.js";
import { describeTile } from "./scales.js";
import { hasKernels, type LinearShape, type StoredLinear, storedShape } from "./stored-linear.js";

/** The names under which encodings keep a module's codes. */
const WEIGHT_NAMES = ["weight", "weight_packed", "compressed"];

/** Reads modules by name, whatever their format. Dummy weights are sized to keep a unit input at unit size. */
export class ModuleReader {
  /** Things that the operator should see in the log. */
  readonly notes = new Set<string>();

  /** The unquantised linears so far, by module, and the stacks of them, by tensor: what `octavo quantize` converts. */
  readonly plainLinears = new Map<string, StoredLinear | StoredLinear[]>();

  constructor(
    readonly checkpoint: Checkpoint,
    private readonly format: Format,
  ) {}

  /** Whether the module has a weight. */
  has(module: string): boolean {
    return WEIGHT_NAMES.some((name) => this.checkpoint.has(`${module}.${name}`));
  }

  bias(module: string, length: number): Float32Array {
    return this.vector(`${module}.bias`, length, 0);
  }

  /** An embedding table, which no format quantises. */
  table(module: string, shape: LinearShape): StoredLinear {
    this.suggestPlain(module, shape);
    return this.readPlain(module, shape);
  }

  /** A head of its own, or another module that formats may quantise and seldom do. */
  head(module: string, shape: LinearShape): StoredLinear {
    this.suggestPlain(module, shape);
    return this.read(module, shape);
  }

  linear(module: string, shape: LinearShape, hasBias: boolean): StoredLinear {
    if (this.format.quantized) this.format.encodings[0].suggest(this.checkpoint, module, shape);
    else this.suggestPlain(module, shape);
    const source = this.read(module, shape);
    if (source.weight === this.checkpoint.peek(`${module}.weight`) && !source.scales)
      this.plainLinears.set(module, source);
    return { ...source, bias: hasBias ? this.bias(module, shape.rows) : undefined };
  }

  /** The unquantised linears in a tensor of [count, rows, columns]. */
  stacked(name: string, count: number, shape: LinearShape): StoredLinear[] {
    const each = storedShape(shape);
    const stack = this.checkpoint.take(name, FLOAT_TYPES, [count, ...each]);
    const bytes = shape.rows * shape.columns * STORED_BYTES[stack.dtype];
    const sources = Array.from({ length: count }, (_, index) => ({
      ...shape,
      weight: { ...stack, shape: each, position: stack.position + index * bytes },
    }));
    this.plainLinears.set(name, sources);
    return sources;
  }

  private read(module: string, shape: LinearShape): StoredLinear {
    for (const encoding of this.format.encodings) {
      const source = encoding.read(this.checkpoint, module, shape);
      if (source) return hasKernels(source) ? source : this.widened(source);
    }
    const name = `${module}.weight`;
    if (!this.format.quantized && this.checkpoint.peek(name)?.dtype === "F8_E4M3") {
      throw new UserError(`Tensor ${name} is FP8, but config.json has no quantization_config to name its format`);
    }
    return this.readPlain(module, shape);
  }

  private widened(source: StoredLinear): StoredLinear {
    const values = source.scales ? `FP8 ${describeTile(source.scales.tile)}` : source.weight.dtype;
    const kind = source.compression ? `2:4 sparse ${values}` : values;
    this.notes.add(`There are no kernels for ${kind}: those weights take the memory and time of unquantised ones`);
    return dequantized(source);
  }

  private readPlain(module: string, shape: LinearShape): StoredLinear {
    return { ...shape, weight: this.checkpoint.take(`${module}.weight`, FLOAT_TYPES, storedShape(shape)) };
  }

  vector(name: string, size: number | readonly number[], dummyMean: number): Float32Array {
    const shape = [size].flat();
    this.checkpoint.suggest(name, { dtype: "F32", shape, mean: dummyMean, deviation: 0.05 });
    return readFloats(this.checkpoint.take(name, FLOAT_TYPES, shape));
  }

  private suggestPlain(module: string, shape: LinearShape): void {
    const deviation = 1 / Math.sqrt(shape.columns);
    this.checkpoint.suggest(`${module}.weight`, { dtype: "BF16", shape: storedShape(shape), mean: 0, deviation });
  }
}
