import { UserError } from "../errors.js";
import type { DeviceMemory } from "../program/memory.js";
import { type InputQuantization, type LinearOp, type Matrix, ROW_GROUP } from "../program/ops.js";
import {
  gatherBlockScales,
  gatherRowScales,
  groupSpacing,
  leadingZeros,
  type MatrixLayout,
  paddedShape,
} from "./layout.js";
import type { StoredLinear } from "./reader.js";
import type { Transfer } from "./transfer.js";
import { type Precision, unquantizedType } from "./unquantized.js";

/** What a linear op needs to know of its weights. */
export type LinearWeights = Pick<LinearOp, "weight" | "scales" | "quantize">;

function storageOf({ scales }: StoredLinear): string {
  if (!scales) return "unquantised";
  return scales.layout === "block" ? "FP8 with block scales" : "FP8 with tensor or channel scales";
}

export function storedAlike(sources: readonly StoredLinear[]): boolean {
  return sources.every((source) => storageOf(source) === storageOf(sources[0]));
}

function checkFusible([first, ...others]: readonly StoredLinear[]): void {
  const odd = others.find((source) => storageOf(source) !== storageOf(first));
  if (!odd) return;
  const [a, b] = [first, odd].map((source) => `${source.weight.name} is ${storageOf(source)}`);
  throw new UserError(`${a} and ${b}, but they run as one matrix and must be stored alike`);
}

/** Fused modules read the same input, and the largest of their scales clips none of it. */
function inputQuantization(sources: readonly StoredLinear[]): InputQuantization {
  const scales = sources.flatMap((source) => source.scales?.input ?? []);
  return scales.length === sources.length
    ? { granularity: "static", scale: Math.max(...scales) }
    : { granularity: "token" };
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
    const { scales } = sources[0];
    const storedTypes = sources.map((source) => source.weight.dtype);
    const weight = this.memory.matrix(scales ? "f8" : unquantizedType(storedTypes, precision), rows, columns);
    const computedScales = !scales && weight.dtype === "f8" ? this.memory.zeros("f32", 1, rows) : undefined;
    this.queue(layout, weight, computedScales);

    if (scales?.layout === "block") {
      const values = this.memory.floats(gatherBlockScales(layout), rows / ROW_GROUP);
      return { weight, scales: { granularity: "block", values }, quantize: { granularity: "token" } };
    }
    const values = scales ? this.memory.floats(gatherRowScales(layout)) : computedScales;
    return values
      ? { weight, scales: { granularity: "row", values }, quantize: inputQuantization(sources) }
      : { weight };
  }

  private queue(layout: MatrixLayout, matrix: Matrix, scales: Transfer["target"]["scales"]): void {
    const { columns } = layout;
    for (const { source, rows, targetRow: row } of layout.pieces) {
      const target = { matrix, row, groupSpacing: groupSpacing(layout), column: leadingZeros(source, columns), scales };
      this.transfers.push({ source, rows, columns, target });
    }
  }
}
