import { readArchitecture } from "../architectures/registry.js";
import { Config } from "../checkpoint/config.js";
import { DummyCheckpoint } from "../checkpoint/dummy.js";
import { openCheckpoint } from "../checkpoint/folder.js";
import { UserError } from "../errors.js";
import type { RankGroup, Shard } from "../layers/shard.js";
import type { NativeDevice } from "../program/addon.js";
import type { Format } from "../quant/format.js";
import { ATTENTION_SCALE_NAMES, describeKvScales } from "../quant/kv-scales.js";
import { recognizeFormat } from "../quant/recognize.js";
import { runTransfers } from "../quant/transfer.js";
import type { LoadedModel, ModelPlan } from "./api.js";
import { Programs } from "./programs.js";
import { ALONE, createShard } from "./shard.js";

function listNotes(plan: ModelPlan, format: Format, shard: Shard): string[] {
  const notes: string[] = [];
  if (plan.source.dummy) notes.push("The weights are random, so the output means nothing");
  if (plan.quantize && !format.fp8) notes.push("Linear layers were quantised to FP8, with a scale for each row");
  if (plan.kvCache === "fp8") notes.push(describeKvScales(shard.cache.scales));
  return notes;
}

/** Puts one rank's shard on its device. Any fault in the checkpoint's headers or scales shows before a matrix is read. */
export async function loadModel(
  device: NativeDevice,
  plan: ModelPlan,
  group: RankGroup,
  onProgress: (fraction: number) => void,
  stage = ALONE,
): Promise<LoadedModel> {
  const { folder, dummy } = plan.source;
  const config = new Config(plan.source.config);
  const architecture = readArchitecture(config);
  const format = recognizeFormat(config);
  if (architecture.learnedPositions && plan.maxModelLength > architecture.maxPositions) {
    throw new UserError(`--max-model-len cannot exceed the model's ${architecture.maxPositions} learned positions`);
  }

  const checkpoint = dummy || folder === undefined ? new DummyCheckpoint() : await openCheckpoint(folder);
  try {
    const shard = createShard(device, plan, group, checkpoint, format, stage);
    const decoder = architecture.build(shard);
    checkpoint.refuseUnused([architecture.skipped, ATTENTION_SCALE_NAMES]);
    const programs = new Programs(device, shard, decoder, plan);
    programs.reserveScratch();
    await runTransfers(device, shard.weights.transfers, onProgress);
    return {
      blockBytes: shard.cache.pool.entryBytes,
      stateBytes: shard.states.entryBytes,
      weightBytes: programs.weightBytes,
      notes: listNotes(plan, format, shard),
      prepare: (blockCount, stateCount = 1) => programs.prepare(blockCount, stateCount),
    };
  } finally {
    checkpoint.close();
  }
}
