import { UserError } from "../errors.js";
import type { DeviceMemory } from "../program/memory.js";
import type { InputQuantization, LinearOp, Matrix, MatrixType, WeightScales } from "../program/ops.js";
import {
  gatherGridScales,
  gatherRowScales,
  granularityOf,
  groupSpacing,
  leadingZeros,
  type MatrixLayout,
  paddedShape,
} from "./layout.js";
import type { StoredLinear } from "./stored-linear.js";
import type { Transfer } from "./transfer.js";
import { type Precision, unquantizedType } from "./unquantized.js";

/** What a linear op needs to know of its weights. */
export type LinearWeights = Pick<LinearOp, "weight" | "scales" | "quantize">;

const SCALE_WORDS = { row: "tensor or channel", block: "block", vector: "vector" };
const COMPRESSION_WORDS = {
  sparseF8: "FP8 with a 2:4 bitmask",
  fp4: "FP4",
  groupedF8: "FP8 with scales for narrow groups",
};

function storageOf({ scales, compression, companion }: StoredLinear): string {
  if (compression && companion) return COMPRESSION_WORDS[compression];
  return scales ? `FP8 with ${SCALE_WORDS[granularityOf(scales)]} scales` : "unquantised";
}

/** Whether the modules can run as one matrix. */
export function storedAlike(sources: readonly StoredLinear[]): boolean {
  return sources.every((source) => storageOf(source) === storageOf(sources[0]));
}

function checkFusible([first, ...others]: readonly StoredLinear[]): void {
  const odd = others.find((source) => storageOf(source) !== storageOf(first));
  if (!odd) return;
  const [a, b] = [first, odd].map((source) => `${source.weight.name} is ${storageOf(source)}`);
  throw new UserError(`${a} and ${b}, but they run as one matrix and must be stored alike`);
}

/** Dense tensors of which only some are 2:4 run as one dense matrix. */
function matrixType(sources: readonly StoredLinear[], precision: Precision): MatrixType {
  const [{ scales, compression }] = sources;
  if (compression && sources.every((source) => source.compression)) return compression;
  const storedTypes = sources.map((source) => source.weight.dtype);
  return scales ? "f8" : unquantizedType(storedTypes, precision);
}

/** Fused modules read the same input, and the largest of their scales clips none of it. */
function inputQuantization(sources: readonly StoredLinear[], { granularity }: WeightScales): InputQuantization {
  const inputs = sources.map((source) => source.input);
  const scales = inputs.flatMap((input) => (input?.granularity === "static" ? input.scale : []));
  if (granularity === "row" && scales.length === sources.length) {
    return { granularity: "static", scale: Math.max(...scales) };
  }
  return inputs.find((input) => input?.granularity === "token") ?? { granularity: "token" };
}

/** Allocates matrices and uploads their scales. The weights follow once the whole checkpoint has been checked. */
export class DeviceWeights {
  readonly transfers: Transfer[] = [];

  constructor(
    private readonly memory: DeviceMemory,
    private readonly precision: Precision,
  ) {}

  linear(layout: MatrixLayout): LinearWeights {
    return this.load(layout, this.precision);
  }

  /** For embeddings and the head, which are never quantised at load. */
  asStored(layout: MatrixLayout): LinearWeights {
    return this.load(layout, { ...this.precision, quantize: false });
  }

  private load(layout: MatrixLayout, precision: Precision): LinearWeights {
    const sources = layout.pieces.map((piece) => piece.source);
    checkFusible(sources);
    const { rows, columns } = paddedShape(layout);
    const weight = this.memory.matrix(matrixType(sources, precision), rows, columns);
    const computed = !sources[0].scales && weight.dtype === "f8" ? this.memory.zeros("f32", 1, rows) : undefined;
    this.queue(layout, weight, computed);
    const scales: WeightScales | undefined = computed
      ? { granularity: "row", values: computed }
      : this.scalesOf(layout);
    if (!scales) return { weight };
    if (precision.vectorInputs && scales.granularity !== "row") {
      return { weight, scales, quantize: { granularity: "vector" } };
    }
    return { weight, scales, quantize: inputQuantization(sources, scales) };
  }

  private scalesOf(layout: MatrixLayout): WeightScales | undefined {
    const { scales } = layout.pieces[0].source;
    if (!scales) return undefined;
    const granularity = granularityOf(scales);
    if (granularity === "row") return { granularity, values: this.memory.floats(gatherRowScales(layout)) };
    const { values, rows } = gatherGridScales(layout, granularity === "vector");
    return { granularity, values: this.memory.floats(values, rows) };
  }

  private queue(layout: MatrixLayout, matrix: Matrix, scales: Transfer["target"]["scales"]): void {
    const { columns } = layout;
    for (const { source, rows, targetRow: row } of layout.pieces) {
      const target = { matrix, row, groupSpacing: groupSpacing(layout), column: leadingZeros(source, columns), scales };
      // The source's scales are large, and can now be freed.
      this.transfers.push({ source: { ...source, scales: undefined }, rows, columns, target });
    }
  }
}
