import type { NativeDevice } from "../../program/addon.js";
import {
  type BufferId,
  DTYPE_BYTES,
  type DType,
  type Matrix,
  type MatrixType,
  type Norm,
  type Op,
  type PackOp,
  ROW_GROUP,
  type Tensor,
} from "../../program/ops.js";
import { Header } from "../../program/step-layout.js";
import { BUFFER_ALIGNMENT, roundUp, tensorBytes } from "../../program/tensors.js";
import { type HostTensor, randomTensor } from "./random.js";

/** A byte that makes NaN in every floating-point type. */
export const POISON = 0xff;
const GUARD_BYTES = BUFFER_ALIGNMENT;
const ROW_ALIGNMENT = 16;

export function wholePack(source: Tensor, matrix: Matrix, companion?: Tensor): PackOp {
  const placement = { row: 0, groupSpacing: ROW_GROUP, column: 0 };
  return {
    op: "pack",
    source,
    companion,
    transposed: false,
    sourceColumn: 0,
    columnCount: source.columns * (companion && matrix.dtype !== "groupedF8" ? 2 : 1),
    matrix,
    ...placement,
  };
}

/** The device memory of one case. Each tensor has a buffer to itself, with poison before, after and between rows. */
export class Testbed {
  private readonly buffers: BufferId[] = [];

  constructor(readonly device: NativeDevice) {}

  /** Not yet written. Rows are aligned, with at least `gap` elements between them; a negative gap packs them. */
  reserve(dtype: DType, rows: number, columns: number, gap = 0): Tensor {
    const stride = gap < 0 ? columns : roundUp(columns + gap, ROW_ALIGNMENT / DTYPE_BYTES[dtype]);
    const shape = { offset: GUARD_BYTES + (gap > 0 ? ROW_ALIGNMENT : 0), dtype, rows, columns, stride };
    const buffer = this.device.allocate(bufferBytes({ ...shape, buffer: 0 }));
    this.buffers.push(buffer);
    return { ...shape, buffer };
  }

  /** Fills the first rows from `host`, and poisons the rest of the buffer. */
  write(tensor: Tensor, host?: HostTensor): Tensor {
    const image = new Uint8Array(bufferBytes(tensor)).fill(POISON);
    const elementBytes = DTYPE_BYTES[tensor.dtype];
    for (let row = 0; host && row < host.rows; row++) {
      const bytes = host.bytes.subarray(row * host.columns * elementBytes, (row + 1) * host.columns * elementBytes);
      image.set(bytes, tensor.offset + row * tensor.stride * elementBytes);
    }
    this.device.upload(tensor.buffer, 0, image);
    return tensor;
  }

  poisoned(dtype: DType, rows: number, columns: number, gap = 0): Tensor {
    return this.write(this.reserve(dtype, rows, columns, gap));
  }

  tensor(host: HostTensor, rows = host.rows, gap = 0): Tensor {
    return this.write(this.reserve(host.dtype, rows, host.columns, gap), host);
  }

  /** With no gap between rows, aligned or not. */
  dense(host: HostTensor): Tensor {
    return this.tensor(host, host.rows, -1);
  }

  norm({ kind, weight, bias, epsilon }: HostNorm): Norm {
    return { kind, weight: this.dense(weight), bias: bias && this.dense(bias), epsilon };
  }

  emptyMatrix(dtype: MatrixType, rows: number, columns: number): Matrix {
    const buffer = this.device.allocateMatrix(dtype, rows, columns);
    this.buffers.push(buffer);
    return { buffer, dtype, rows, columns };
  }

  /** Repeats the band's rows until there are `rows` of them. Its companion is as `pack` takes it. */
  matrix(band: HostTensor, rows = band.rows, dtype: MatrixType = band.dtype, companion?: HostTensor): Matrix {
    const matrix = this.emptyMatrix(dtype, rows, band.columns * (dtype === "fp4" ? 2 : 1));
    const [source, second] = [this.dense(band), companion && this.dense(companion)];
    const faults = dtype in DTYPE_BYTES ? undefined : this.reserve("i32", 1, 1);
    const packs: PackOp[] = [];
    for (let row = 0; row < rows; row += band.rows) {
      const top = { rows: Math.min(band.rows, rows - row) };
      packs.push({ ...wholePack({ ...source, ...top }, matrix, second && { ...second, ...top }), row, faults });
    }
    this.run(packs);
    return matrix;
  }

  run(ops: readonly Op[], step?: Int32Array, capture = false, results?: Int32Array): void {
    const program = this.device.compile(ops, { capture });
    this.device.run(program, step);
    if (step?.[Header.lateWords]) this.device.resume(step.subarray(step[Header.words]));
    this.device.wait(results);
    this.device.release(program);
  }

  free(): void {
    for (const buffer of this.buffers.splice(0)) this.device.free(buffer);
  }
}

/** Of the buffer that a testbed made for this tensor. */
export function bufferBytes(tensor: Tensor): number {
  return tensor.offset + tensorBytes(tensor) + GUARD_BYTES;
}

export interface HostNorm extends Pick<Norm, "kind" | "epsilon"> {
  weight: HostTensor;
  bias?: HostTensor;
}

/** Its epsilon is large enough to show in the result. */
export function randomNorm(kind: Norm["kind"], columns: number, seed: number): HostNorm {
  const weight = randomTensor("f32", 1, columns, seed, { mean: 1, deviation: 0.25 });
  const bias = kind === "layer" ? randomTensor("f32", 1, columns, seed + 1, { mean: 0, deviation: 0.25 }) : undefined;
  return { kind, weight, bias, epsilon: 0.02 };
}
