import type { CachePool } from "../program/caches.js";
import type { DeviceMemory } from "../program/memory.js";
import type { DType, Tensor } from "../program/ops.js";
import type { DeviceWeights } from "../quant/device-weights.js";
import type { KvScales } from "../quant/kv-scales.js";
import type { ModuleReader } from "../quant/reader.js";

export interface RankGroup {
  rank: number;
  size: number;
}

/** What layers build one rank's part of the model with. */
export interface Shard {
  group: RankGroup;
  modules: ModuleReader;
  weights: DeviceWeights;
  memory: DeviceMemory;
  /** The activations' type. */
  dtype: DType;
  /** The KV cache: a row for each block of `blockSize` tokens. Layers add the scales that an f8 cache uses. */
  cache: { pool: CachePool; dtype: DType; blockSize: number; scales: KvScales[] };
  /** Recurrent state: a row for each slot. */
  states: CachePool;
  /** Activations for a full step, outside the arena and zero until written. One tensor serves each width. */
  zeroedActivations(columns: number): Tensor;
}
