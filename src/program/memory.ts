import { UserError } from "../errors.js";
import type { NativeDevice } from "./addon.js";
import { type BufferId, DTYPE_BYTES, type DType, type Matrix, type MatrixType, type Tensor } from "./ops.js";
import { denseTensor, matrixBytes } from "./tensors.js";

/** Allocates on one device, and tells the operator when the model does not fit. */
export class DeviceMemory {
  private readonly totalBytes: number;
  allocatedBytes = 0;

  constructor(private readonly device: NativeDevice) {
    this.totalBytes = device.memory().totalBytes;
  }

  bytes(count: number): BufferId {
    return this.reserve(count, () => this.device.allocate(count));
  }

  matrix(dtype: MatrixType, rows: number, columns: number): Matrix {
    const allocate = (): BufferId => this.device.allocateMatrix(dtype, rows, columns);
    return { buffer: this.reserve(matrixBytes({ dtype, rows, columns }), allocate), dtype, rows, columns };
  }

  zeros(dtype: DType, rows: number, columns: number): Tensor {
    return denseTensor(this.bytes(rows * columns * DTYPE_BYTES[dtype]), dtype, rows, columns);
  }

  floats(values: Float32Array, rows = 1): Tensor {
    const tensor = this.zeros("f32", rows, values.length / rows);
    this.device.upload(tensor.buffer, 0, values);
    return tensor;
  }

  integers(values: Int32Array): Tensor {
    const tensor = this.zeros("i32", 1, values.length);
    this.device.upload(tensor.buffer, 0, values);
    return tensor;
  }

  /** The CPU hands out pages that it does not have, and would fail only when they are touched: hence the count. */
  private reserve(bytes: number, allocate: () => BufferId): BufferId {
    this.allocatedBytes += bytes;
    try {
      if (this.allocatedBytes > this.totalBytes) throw new Error("out of memory");
      return allocate();
    } catch (cause) {
      const [needed, total] = [this.allocatedBytes, this.totalBytes].map((count) => (count / 2 ** 30).toFixed(1));
      throw new UserError(
        `The model needs at least ${needed} GiB on a device of ${total} GiB (${(cause as Error).message}). ` +
          "`octavo inspect` with the same flags shows all that it needs. Try a smaller model, --quantization fp8, " +
          "more GPUs with --tensor-parallel-size or --pipeline-parallel-size, or a lower --max-num-batched-tokens",
        { cause },
      );
    }
  }
}
