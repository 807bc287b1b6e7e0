import { onTestFinished } from "vitest";
import { readSpeculativeConfig } from "../../src/drafters/config.js";
import type { GenerationEvent, GenerationRequest, StepReport, TokenLogprobs } from "../../src/engine/api.js";
import { stepLimits } from "../../src/engine/batch.js";
import { Generations } from "../../src/engine/generations.js";
import { StepLoop } from "../../src/engine/step-loop.js";
import { loadModel } from "../../src/model/load.js";
import { readModelSource } from "../../src/model/source.js";
import { loadAddon } from "../../src/program/addon.js";
import { TEST_VOCABULARY_SIZE } from "../support/checkpoint-tokenizer.js";

const sourceOf = (folder: string) => readModelSource({ folder, name: folder, dummy: false });

/** One CPU rank in float32 on this thread. It keeps two steps in flight, as only a card does in a server. */
export async function openEngine(folder: string, config: Record<string, unknown>) {
  const { speculation, model: drafterFolder } = readSpeculativeConfig({ adaptive: false, ...config });
  const shape = { maxModelLength: 256, blockSize: 16 };
  const limits = {
    ...stepLimits({ ...shape, tokens: 48, sequences: 4, vocabularySize: TEST_VOCABULARY_SIZE }),
    inFlight: 16,
  };
  const device = new (loadAddon().Device)({ kind: "cpu", limits });
  onTestFinished(() => device.close());
  const sources = {
    source: await sourceOf(folder),
    drafter: drafterFolder ? await sourceOf(drafterFolder) : undefined,
  };
  const plan = { ...sources, ...shape, limits, speculation, quantize: false, eager: false };
  const model = await loadModel(device, { ...plan, dtype: "f32", kvCache: "auto" }, { rank: 0, size: 1 }, () => {});
  const caches = { blockCount: 64, stateCount: model.stateBytes > 0 ? 48 : 0, prefixCaching: true };
  const drafts = speculation && { ...speculation, recurrent: speculation.method === "draft_model", freeRows: 16 };
  const reports: StepReport[] = [];
  const runner = model.prepare({ ...shape, ...caches });
  const loop = new StepLoop({ ...model, ...shape, ...caches, limits, drafts, stepsInFlight: 2 }, runner, (update) => {
    generations.read(update.entries);
    reports.push(update.report);
  });
  const generations = new Generations((command) => loop.accept(command), TEST_VOCABULARY_SIZE, new Int32Array(1));

  /** Runs the requests together. `verdicts` has what each step that verified drafts made of them. */
  return (...requests: GenerationRequest[]) => {
    const replies: (Omit<GenerationEvent, "prefill"> & { promptLogprobs?: TokenLogprobs[] })[] = [];
    for (const [index, request] of requests.entries()) {
      generations.start(request, ({ prefill, ...event }) => {
        replies[index] = { ...event, promptLogprobs: prefill?.promptLogprobs };
      });
    }
    while (loop.turn());
    generations.deliver();
    const counts = reports.splice(0).flatMap((report) => report.speculation ?? []);
    const verdicts = counts.map(({ draftTokens, accepted }) => {
      return { drafted: draftTokens, accepted: accepted.reduce((sum, count) => sum + count, 0) };
    });
    return { replies, verdicts };
  };
}
