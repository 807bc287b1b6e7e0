/** Runs a model over samples on one device in this thread, with no engine round it. */

import { setImmediate } from "node:timers/promises";
import { stepLimits } from "../engine/batch.js";
import type { Shard } from "../layers/shard.js";
import type { ModelPlan, ModelSource } from "../model/api.js";
import { buildModel } from "../model/load.js";
import { ALONE } from "../model/shard.js";
import { summarizeModel } from "../model/summary.js";
import { type DeviceOptions, loadAddon, type NativeDevice } from "../program/addon.js";
import { buildStep } from "../program/build-step.js";
import { NO_STATE, RESULT_WORDS, ResultField } from "../program/step-layout.js";
import { runTransfers } from "../quant/transfer.js";

const SAMPLE_TOKENS = 1024;
const STEP_TOKENS = 256;
const BLOCK_SIZE = 16;

export type DeviceChoice = Pick<DeviceOptions, "kind" | "index" | "threads">;

/** `maxModelLength` is the longest sample. */
export function planScoring(source: ModelSource): ModelPlan {
  const { vocabularySize, maxPositions } = summarizeModel(source);
  const context = { maxModelLength: Math.min(SAMPLE_TOKENS, maxPositions), blockSize: BLOCK_SIZE };
  const limits = {
    ...stepLimits({ tokens: STEP_TOKENS, sequences: 1, vocabularySize, ...context }),
    outputs: STEP_TOKENS,
  };
  return { source, dtype: "bf16", quantize: false, kvCache: "auto", eager: true, limits, ...context };
}

/** Each row scores the token after it. Recurrent state goes back and forth between two slots. */
function stepsOf(tokens: readonly number[], blocks: readonly number[]): { rows: number; step: Int32Array }[] {
  return Array.from({ length: Math.ceil((tokens.length - 1) / STEP_TOKENS) }, (_, index) => {
    const position = index * STEP_TOKENS;
    const rows = Math.min(STEP_TOKENS, tokens.length - 1 - position);
    const outputs = Array.from({ length: rows }, (_, row) => ({ row, draws: false, topCount: 0 }));
    const states = { state: index === 0 ? NO_STATE : (index - 1) % 2, savedStates: [index % 2] };
    const newTokens = tokens.slice(position, position + rows + 1);
    return { rows, step: buildStep([{ rows, position, blocks, newTokens, outputs, ...states }]) };
  });
}

export interface Scoring {
  samples: readonly number[][];
  device: DeviceChoice;
  onProgress(fraction: number): void;
}

/** Stands between the model and its device. `loaded` is called once the weights are there. */
export type Observer = (device: NativeDevice) => { device: NativeDevice; loaded(shard: Shard): void };

/** e to the mean surprise at every token of a sample but its first. */
export async function measurePerplexity(source: ModelSource, job: Scoring, observe?: Observer): Promise<number> {
  const plan = planScoring(source);
  const opened = new (loadAddon().Device)({ ...job.device, limits: plan.limits });
  const observer = observe?.(opened);
  const device = observer?.device ?? opened;
  const blocks = Array.from({ length: Math.ceil(plan.maxModelLength / BLOCK_SIZE) }, (_, block) => block);
  const total = job.samples.reduce((sum, tokens) => sum + tokens.length - 1, 0);
  const results = new Float32Array(STEP_TOKENS * RESULT_WORDS);
  return buildModel(device, plan, [ALONE, ALONE], async ({ shard, programs }) => {
    await runTransfers(opened, shard.weights.transfers, () => {});
    observer?.loaded(shard);
    const runner = programs.prepare({ blockCount: blocks.length, stateCount: 2, maxModelLength: plan.maxModelLength });
    let [surprise, done] = [0, 0];
    for (const tokens of job.samples) {
      for (const { rows, step } of stepsOf(tokens, blocks)) {
        runner.run(step);
        runner.wait(new Int32Array(results.buffer));
        for (let row = 0; row < rows; row++) surprise -= results[row * RESULT_WORDS + ResultField.logprob];
        done += rows;
        job.onProgress(done / total);
        // Lets a signal in.
        await setImmediate();
      }
    }
    return Math.exp(surprise / total);
  }).finally(() => opened.close());
}
