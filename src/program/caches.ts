import type { BufferId, DType, Tensor } from "./ops.js";
import { BUFFER_ALIGNMENT, denseTensor, roundUp, tensorBytes } from "./tensors.js";

/**
 * Tensors that outlive a step and have a row for each entry of a pool: a KV block, or a slot of recurrent state.
 * Layers reserve them before the pool's size is known. Ops point at these objects, and `place` moves them.
 */
export class CachePool {
  private readonly tensors: Tensor[] = [];

  reserve(dtype: DType, columns: number): Tensor {
    const tensor = denseTensor(0, dtype, 1, columns);
    this.tensors.push(tensor);
    return tensor;
  }

  /** What one entry costs over all layers. */
  get entryBytes(): number {
    return this.tensors.reduce((sum, tensor) => sum + tensorBytes({ ...tensor, rows: 1 }), 0);
  }

  /** Returns the buffer that holds the pool, unless no layer uses it. */
  place(entries: number, allocate: (bytes: number) => BufferId): BufferId | undefined {
    let bytes = 0;
    for (const tensor of this.tensors) {
      Object.assign(tensor, { rows: entries, offset: bytes });
      bytes += roundUp(tensorBytes(tensor), BUFFER_ALIGNMENT);
    }
    if (bytes === 0) return undefined;
    const buffer = allocate(bytes);
    for (const tensor of this.tensors) tensor.buffer = buffer;
    return buffer;
  }
}
