/** Runs a model on CPU ranks with no engine or server round it, which makes a comparison take milliseconds. */

import { Piscina } from "piscina";
import { afterAll } from "vitest";
import type { ModelPlan, ModelSource } from "../../src/model/api.js";
import { loadAddon } from "../../src/program/addon.js";
import { buildStep } from "../../src/program/build-step.js";
import { TEST_CACHES, testPlan } from "./listing-device.js";

/** FP32 rounding comes to about 1e-5, and any fault in the wiring to 1e-2 or more. */
export const F32_TOLERANCE = 2e-4;

const BLOCKS = [5, 2, 7, 0, 3, 6, 1, 4];

/** Rows `start` to `end` of one sequence, each scoring the token after it. */
function scoringStep(tokens: number[], start: number, end: number) {
  const outputs = Array.from({ length: end - start }, (_, row) => ({ row, draws: false, topCount: 0 }));
  return buildStep([
    {
      rows: end - start,
      position: start,
      blocks: BLOCKS,
      state: start > 0 ? 0 : undefined,
      savedStates: [0],
      newTokens: tokens,
      newTokenPosition: 0,
      outputs,
    },
  ]);
}

/** Gives a function that returns, for each rank, the logprob of every token after the first. */
export function modelRanks(most: number) {
  const filename = new URL("./model-rank.js", import.meta.url).href;
  const pool = new Piscina({ filename, minThreads: most, maxThreads: most });
  afterAll(() => pool.destroy());
  return (source: ModelSource, tokens: number[], size: number, changes?: Partial<ModelPlan>): Promise<number[][]> => {
    const rows = tokens.length - 1;
    const cuts = [0, 5, rows - 1, rows];
    const shared = {
      plan: testPlan(source, changes),
      abort: new Int32Array(new SharedArrayBuffer(4)),
      caches: TEST_CACHES,
      steps: cuts.slice(1).map((end, index) => scoringStep(tokens, cuts[index], end)),
    };
    const state = new Uint8Array(new SharedArrayBuffer(loadAddon().groupStateBytes));
    return Promise.all(
      Array.from({ length: size }, (_, rank) => pool.run({ ...shared, group: { rank, size, state } })),
    );
  };
}
