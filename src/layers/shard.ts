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
  /** The ranks that split each layer. */
  group: RankGroup;
  /** Which run of the layers this rank holds. Only the decoder and the vocabulary need to know. */
  stage: RankGroup;
  /** Ranks divide a layer's experts among them, rather than split each one. */
  expertParallel: boolean;
  /** A model drafts for every sequence, so most have several rows in a step. A lookup does so only now and then. */
  alwaysDrafts: boolean;
  modules: ModuleReader;
  weights: DeviceWeights;
  memory: DeviceMemory;
  /** The activations' type. */
  dtype: DType;
  /** The KV cache: a row for each block of `blockSize` tokens. Layers add the scales that an f8 cache uses. */
  cache: { pool: CachePool; dtype: DType; blockSize: number; scales: KvScales[] };
  /** Recurrent state: a row for each slot. */
  states: CachePool;
  /** Activations for a full step, outside the arena, behind columns that stay zero. Equal requests share a tensor. */
  paddedActivations(zeros: number, width: number): Tensor;
  /** Allocates nothing: building another stage's layer with it only checks that layer's tensors. */
  readonly elsewhere?: Shard;
}
