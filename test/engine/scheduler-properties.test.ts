import fc from "fast-check";
import { expect, test } from "vitest";
import { POISON, reference } from "./fake-device.js";
import { createRig, promptOf, requestOf } from "./rig.js";

const MAX_MODEL_LENGTH = 112;
const token = fc.nat(POISON - 1);
const sometimes = <T>(value: fc.Arbitrary<T>) => fc.oneof({ arbitrary: fc.constant(undefined), weight: 3 }, value);

/** Prompts start from one of two stems, so that they often share prefixes. */
const requests = fc
  .record({
    stem: fc.tuple(fc.constantFrom(0, 3, 8, 17, 70, 72), fc.nat(1)),
    tail: fc.array(fc.oneof({ arbitrary: token, weight: 40 }, fc.constant(POISON)), { minLength: 1, maxLength: 8 }),
    maxTokens: fc.constantFrom(0, 1, 2, 9, 20, 32, 32),
    minTokens: fc.nat(6),
    stopTokens: fc.array(token, { maxLength: 1 }),
    logprobs: sometimes(fc.nat(3)),
    promptLogprobs: sometimes(fc.nat(3)),
    cacheSalt: sometimes(fc.constant("tenant")),
    sampling: fc.record({
      temperature: fc.constantFrom(0, 0.75),
      seed: fc.bigInt({ min: 0n, max: 2n ** 64n - 1n }),
      logitBias: fc
        .array(fc.tuple(token, fc.integer({ min: -30, max: 30 })), { maxLength: 3 })
        .map((pairs) => new Map(pairs)),
      allowedTokens: sometimes(fc.array(token, { minLength: 1, maxLength: 5 })),
    }),
  })
  .map(({ stem, tail, ...rest }) => requestOf([...promptOf(...stem), ...tail], rest));

const actions = fc.oneof(
  { arbitrary: fc.record({ start: requests, maskLag: sometimes(fc.constantFrom(0, 0, 1, 5)) }), weight: 5 },
  { arbitrary: fc.record({ turns: fc.integer({ min: 1, max: 12 }), deliver: fc.boolean() }), weight: 3 },
  { arbitrary: fc.record({ abort: fc.nat() }), weight: 1 },
);

const settings = fc
  .record({
    blockSize: fc.constantFrom(1, 2, 4, 16),
    spareBlocks: fc.constantFrom(0, 0, 3, 20, 400),
    stateCount: fc.constantFrom(0, 0, 3, 5, 16, 80),
    drafts: fc.option(fc.record({ most: fc.constantFrom(1, 3, 7), adaptive: fc.boolean(), recurrent: fc.boolean() }), {
      nil: undefined,
      freq: 3,
    }),
    stages: fc.constantFrom(1, 1, 1, 1, 2),
    prefixCaching: fc.constantFrom(true, true, false),
    stepsInFlight: fc.constantFrom(2, 2, 1),
    limits: fc.record({
      tokens: fc.constantFrom(1, 3, 7, 32, 200),
      sequences: fc.constantFrom(1, 2, 6, 6),
      outputs: fc.constantFrom(6, 9, 256),
      words: fc.constantFrom(750, 10_000),
    }),
  })
  .map(({ spareBlocks, ...rest }) => ({
    ...rest,
    drafts: rest.stages > 1 ? undefined : rest.drafts,
    maxModelLength: MAX_MODEL_LENGTH,
    blockCount: MAX_MODEL_LENGTH / rest.blockSize + spareBlocks,
  }));

test("any mix of arrivals, aborts, masks, drafts, states and budgets gives each request its solo result, and leaks nothing", () => {
  const seen = { preemptions: 0, prefixHitTokens: 0, failures: 0, aborts: 0, splitSteps: 0 };
  const seenWithStates = { accepted: 0, rejected: 0, snapshotTokens: 0 };
  const property = fc.property(settings, fc.array(actions, { maxLength: 30, size: "max" }), (setting, script) => {
    const rig = createRig(setting);
    const runs: ReturnType<typeof rig.start>[] = [];
    const aborted = new Set<unknown>();
    for (const action of script) {
      if ("start" in action) {
        const constraint = action.maskLag === undefined ? undefined : rig.constraint(action.maskLag);
        runs.push(rig.start({ ...action.start, constraint }));
      } else if ("turns" in action) for (let turn = 0; turn < action.turns; turn++) rig.turn(action);
      else if (runs.length > 0) {
        const run = runs[action.abort % runs.length];
        run.abort();
        aborted.add(run);
      }
    }
    rig.finish();

    for (const run of runs) {
      const expected = reference(run.request);
      const { tokens, finish } = run.outcome;
      if (aborted.has(run)) expect(tokens).toEqual(expected.tokens.slice(0, tokens.length));
      else expect(run.outcome).toEqual(expected);
      if (finish === "error") seen.failures++;
      if (finish === undefined) seen.aborts++;
    }
    seen.splitSteps += rig.device.splitSteps;
    seen.preemptions += rig.total("preemptions");
    seen.prefixHitTokens += rig.total("prefixHitTokens");
    if (setting.stateCount > 0) {
      seenWithStates.accepted += rig.draftTotals().accepted;
      seenWithStates.rejected += rig.draftTotals().rejected;
      seenWithStates.snapshotTokens += rig.total("prefixHitTokens");
    }

    // Every slot can still be filled at once, and then every block that the context allows.
    const { limits, blockCount, stateCount } = setting;
    const width = Math.min(limits.sequences, limits.tokens, Math.floor(blockCount / 8), (stateCount || Infinity) - 1);
    for (let i = 0; i < width; i++) rig.start(requestOf([i], { maxTokens: 1 }));
    rig.finish();
    if (width > 0) expect(rig.device.steps.at(-1)).toHaveLength(width);
    const longest = rig.start(requestOf(promptOf(MAX_MODEL_LENGTH - 2, 5), { maxTokens: 2 }));
    rig.finish();
    expect(longest.outcome).toEqual(reference(longest.request));
  });
  fc.assert(property, { seed: 20_270_102, numRuns: 300 });
  for (const [what, count] of Object.entries({ ...seen, ...seenWithStates })) expect(count, what).toBeGreaterThan(20);
});
