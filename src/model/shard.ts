import type { Checkpoint } from "../checkpoint/checkpoint.js";
import type { RankGroup, Shard } from "../layers/shard.js";
import type { NativeDevice } from "../program/addon.js";
import { CachePool } from "../program/caches.js";
import { DeviceMemory } from "../program/memory.js";
import type { Tensor } from "../program/ops.js";
import { DeviceWeights } from "../quant/device-weights.js";
import type { Format } from "../quant/format.js";
import { ModuleReader } from "../quant/reader.js";
import { absentDevice } from "./absent-device.js";
import type { ModelPlan } from "./api.js";

export const ALONE: RankGroup = { rank: 0, size: 1 };

/** The parts of a shard that belong to one checkpoint. */
export function readingFrom(
  checkpoint: Checkpoint,
  format: Format,
  memory: DeviceMemory,
  { dtype, quantize, vectorInputs }: Pick<ModelPlan, "dtype" | "quantize" | "vectorInputs">,
): Pick<Shard, "modules" | "weights"> {
  return {
    modules: new ModuleReader(checkpoint, format),
    weights: new DeviceWeights(memory, { dtype, quantize: quantize && !format.quantized, vectorInputs }),
  };
}

export function createShard(
  device: NativeDevice,
  plan: ModelPlan,
  group: RankGroup,
  checkpoint: Checkpoint,
  format: Format,
  stage = ALONE,
): Shard {
  const memory = new DeviceMemory(device);
  const padded = new Map<string, Tensor>();
  const checksOthers = stage.size > 1 && !plan.source.dummy;
  return {
    group,
    stage,
    expertParallel: plan.expertParallel ?? false,
    alwaysDrafts: plan.speculation !== undefined && plan.speculation.method !== "ngram",
    memory,
    ...readingFrom(checkpoint, format, memory, plan),
    dtype: plan.dtype,
    cache: {
      pool: new CachePool(),
      dtype: plan.kvCache === "fp8" ? "f8" : plan.dtype,
      blockSize: plan.blockSize,
      scales: [],
    },
    states: new CachePool(),
    paddedActivations(zeros: number, width: number): Tensor {
      const key = `${zeros} ${width}`;
      const tensor = padded.get(key) ?? memory.zeros(plan.dtype, plan.limits.tokens, zeros + width);
      padded.set(key, tensor);
      return tensor;
    },
    elsewhere: checksOthers ? createShard(absentDevice(device.traits()), plan, group, checkpoint, format) : undefined,
  };
}
