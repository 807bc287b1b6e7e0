import { readArchitecture } from "../architectures/registry.js";
import type { Checkpoint } from "../checkpoint/checkpoint.js";
import { Config } from "../checkpoint/config.js";
import { DummyCheckpoint } from "../checkpoint/dummy.js";
import { openCheckpoint } from "../checkpoint/folder.js";
import type { RankGroup, Shard } from "../layers/shard.js";
import type { NativeDevice } from "../program/addon.js";
import { ATTENTION_SCALE_NAMES, describeKvScales } from "../quant/kv-scales.js";
import { recognizeFormat } from "../quant/recognize.js";
import { runTransfers, type Transfer } from "../quant/transfer.js";
import { absentDevice } from "./absent-device.js";
import type { Footprint, LoadedModel, ModelPlan, ModelSource } from "./api.js";
import { buildDrafter } from "./drafter.js";
import { Programs } from "./programs.js";
import { ALONE, createShard } from "./shard.js";

function describeLoad(plan: ModelPlan, shard: Shard): string[] {
  const format = recognizeFormat(new Config(plan.source.config));
  const notes: string[] = [];
  if (plan.source.dummy) notes.push("The weights are random, so the output means nothing");
  if (plan.quantize && !format.quantized) notes.push("Linear layers were quantised to FP8, with a scale for each row");
  if (plan.kvCache === "fp8") notes.push(describeKvScales(shard.cache.scales));
  return notes;
}

/** Allocates one rank's shard and records its programs, but moves no matrix. Its checkpoints close after `use`. */
export async function buildModel<T>(
  device: NativeDevice,
  plan: ModelPlan,
  [group, stage]: [RankGroup, RankGroup],
  use: (built: { shard: Shard; transfers: Transfer[]; programs: Programs; footprint: Footprint }) => Promise<T>,
): Promise<T> {
  const config = new Config(plan.source.config);
  const architecture = readArchitecture(config);
  const format = recognizeFormat(config);

  const opened: Checkpoint[] = [];
  const open = async ({ folder, dummy }: ModelSource): Promise<Checkpoint> => {
    opened.push(dummy || folder === undefined ? new DummyCheckpoint() : await openCheckpoint(folder));
    return opened[opened.length - 1];
  };
  try {
    const checkpoint = await open(plan.source);
    const shard = createShard(device, plan, group, checkpoint, format, stage);
    const decoder = architecture.build(shard);
    checkpoint.refuseUnused([architecture.skipped, ATTENTION_SCALE_NAMES]);
    const { drafter, transfers } = await buildDrafter({ plan, architecture, format, shard, decoder }, open);
    const residentBytes = shard.memory.allocatedBytes;
    const programs = new Programs(device, shard, decoder, plan, drafter);
    const footprint = {
      layers: decoder.layerRange,
      residentBytes,
      workingBytes: shard.memory.allocatedBytes - residentBytes,
      scratchBytes: programs.scratchBytes,
      positionBytes: programs.positionBytes,
      blockBytes: shard.cache.pool.entryBytes,
      stateBytes: shard.states.entryBytes,
      weightTraffic: programs.weightTraffic,
      notes: [...shard.modules.notes],
    };
    return await use({ shard, transfers, programs, footprint });
  } finally {
    for (const checkpoint of opened) checkpoint.close();
  }
}

/** Puts one rank's shard on its device. Any fault in the checkpoint's headers or scales shows before a matrix is read. */
export function loadModel(
  device: NativeDevice,
  plan: ModelPlan,
  group: RankGroup,
  onProgress: (fraction: number) => void,
  stage = ALONE,
): Promise<LoadedModel> {
  return buildModel(device, plan, [group, stage], async ({ shard, transfers, programs, footprint }) => {
    programs.reserveScratch();
    await runTransfers(device, transfers, onProgress);
    const notes = [...footprint.notes, ...describeLoad(plan, shard)];
    return { ...footprint, notes, prepare: (size) => programs.prepare(size) };
  });
}

/** What `loadModel` would take. */
export function measureModel(plan: ModelPlan, group: RankGroup, stage: RankGroup): Promise<Footprint> {
  return buildModel(absentDevice(), plan, [group, stage], async ({ footprint }) => footprint);
}
