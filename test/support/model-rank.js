/** One CPU rank for test/support/model-ranks.ts. Workers cannot load TypeScript, so this runs the built code. */

import { loadModel } from "../../dist/model/load.js";
import { loadAddon } from "../../dist/program/addon.js";
import { Header, RESULT_WORDS, ResultField } from "../../dist/program/step-layout.js";

export default async function runSteps({ plan, group, abort, caches, steps }) {
  const device = new (loadAddon().Device)({
    kind: "cpu",
    limits: plan.limits,
    threads: 1,
    groups: { tensor: group },
    abort,
  });
  try {
    const runner = (await loadModel(device, plan, group, () => {})).prepare(caches);
    const results = new Float32Array(plan.limits.outputs * RESULT_WORDS);
    return steps.flatMap((step) => {
      runner.run(step);
      runner.wait(new Int32Array(results.buffer));
      return Array.from(
        { length: step[Header.outputs] },
        (_, row) => results[row * RESULT_WORDS + ResultField.logprob],
      );
    });
  } catch (error) {
    Atomics.store(abort, 0, 1);
    throw error;
  } finally {
    device.close();
  }
}
