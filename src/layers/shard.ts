import type { DeviceMemory } from "../program/memory.js";
import type { Tensor } from "../program/ops.js";
import type { DeviceWeights } from "../quant/device-weights.js";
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
  cache: { blockSize: number; fp8: boolean };
  /** Activations for a full step, outside the arena and zero until written. One tensor serves each width. */
  zeroedActivations(columns: number): Tensor;
}
