import { describe, expect, test } from "vitest";
import { POISON, reference } from "./fake-device.js";
import { createRig, promptOf, requestOf, runAll } from "./rig.js";

type Rig = ReturnType<typeof createRig>;

function turns(rig: Rig, count: number) {
  for (let turn = 0; turn < count; turn++) rig.turn();
}

describe("steps", () => {
  test("a prompt is cut into chunks, and nothing is computed past the last token", () => {
    const rig = createRig({ limits: { tokens: 7 } });
    runAll(rig, requestOf(promptOf(16), { maxTokens: 3 }));
    expect(rig.device.steps.flat().join(" ")).toBe("0,7 7,7 14,2 16,1 17,1");
  });

  test("the next step starts before the last one's token is seen", () => {
    const rig = createRig();
    const run = rig.start(requestOf(promptOf(3), { maxTokens: 10 }));
    turns(rig, 4);
    expect([rig.device.steps.length, run.outcome.tokens.length]).toEqual([4, 3]);
  });

  test("with one step in flight, a token is delivered in the turn that draws it", () => {
    const rig = createRig({ stepsInFlight: 1 });
    const run = rig.start(requestOf(promptOf(3)));
    rig.turn();
    expect(run.outcome.tokens).toHaveLength(1);
  });

  test("a stream gets a token in every step of another's long prompt", () => {
    const rig = createRig({ limits: { tokens: 8 } });
    rig.start(requestOf(promptOf(2), { maxTokens: 30 }));
    rig.start(requestOf(promptOf(100, 1)));
    rig.finish();
    expect(rig.device.steps.slice(1, 14)).toEqual(
      Array.from({ length: 13 }, (_, step) => [
        [2 + step, 1],
        [6 + 7 * step, 7],
      ]),
    );
  });

  test("a short prompt overtakes long ones, which go one at a time", () => {
    const rig = createRig({ limits: { tokens: 16 }, stepsInFlight: 1 });
    const start = (length: number, variant: number) =>
      rig.start(requestOf(promptOf(length, variant), { maxTokens: 3 }));
    const runs = [start(100, 0), start(100, 1), start(4, 2)];
    turns(rig, 6);
    expect(rig.device.steps.map((step) => step.join(" "))).toEqual([
      "0,16",
      "16,12 0,4",
      "28,12 4,1",
      "40,12 5,1",
      "52,12",
      "64,12",
    ]);
    rig.finish();
    for (const run of runs) expect(run.outcome).toEqual(reference(run.request));
  });

  test("a step that runs out of words leaves the rest for the next", () => {
    const rig = createRig({ limits: { words: 200 } });
    const sampling = { logitBias: new Map(promptOf(10).map((_, token) => [token, token])) };
    runAll(rig, ...[0, 1, 2, 3, 4, 5].map((variant) => requestOf(promptOf(6, variant), { sampling })));
    expect(Math.max(...rig.device.steps.map((step) => step.length))).toBeLessThan(6);
  });

  test("a reply can outgrow its first buffer", () => {
    runAll(createRig(), requestOf([1], { maxTokens: 399 }));
  });

  test("reports count tokens and the bytes read", () => {
    const rig = createRig();
    runAll(rig, requestOf(promptOf(8), { maxTokens: 2 }));
    expect(rig.reports).toMatchObject([
      { tokens: 8, bytesRead: 1020, deviceSeconds: 0.001, running: 1, usedBlocks: 3, prefixQueryTokens: 8 },
      { tokens: 1, bytesRead: 1030, running: 0, usedBlocks: 0, prefixQueryTokens: 0 },
    ]);
  });
});

describe("endings", () => {
  test("stop tokens are banned until minTokens, even when biased", () => {
    const sampling = { logitBias: new Map([[3, 100]]) };
    const [run] = runAll(createRig(), requestOf([1], { maxTokens: 9, minTokens: 4, stopTokens: [3], sampling }));
    expect([run.outcome.tokens.indexOf(3), run.outcome.finish]).toEqual([4, "stop"]);
  });

  test("an abort frees everything, whether queued, in prefill or in decode", () => {
    const rig = createRig({ limits: { sequences: 2, tokens: 8 } });
    const runs = [2, 200, 5].map((length) => rig.start(requestOf(promptOf(length), { maxTokens: 100 })));
    turns(rig, 4);
    expect(rig.reports.at(-1)).toMatchObject({ running: 2, waiting: 1 });
    for (const run of runs) run.abort();
    rig.finish();
    expect(rig.device.steps).toHaveLength(4);
  });

  test("a listener may abort a generation whose event is already due", () => {
    const rig = createRig();
    rig.generations.start(requestOf([1]), () => second.abort());
    const second = rig.start(requestOf([2]));
    rig.finish();
    expect(second.events).toEqual([]);
  });

  test("tokens that pile up are delivered as one event", () => {
    const rig = createRig();
    const run = rig.start(requestOf([1], { logprobs: 1 }));
    while (rig.turn({ deliver: false }));
    rig.finish();
    expect(run.events).toHaveLength(1);
    expect(run.outcome).toEqual(reference(run.request));
  });

  test("events can be delivered a few at a time, and those left waiting merge", () => {
    const rig = createRig({ stepsInFlight: 1 });
    const runs = [1, 2, 3].map((token) => rig.start(requestOf([token])));
    const counts = () => runs.map(({ events }) => events.map(({ tokens }) => tokens.length));
    rig.turn({ deliver: false });
    expect([rig.generations.deliver(2), counts()]).toEqual([true, [[1], [1], []]]);
    rig.turn({ deliver: false });
    expect([rig.generations.deliver(2), counts()]).toEqual([true, [[1, 1], [1], [2]]]);
    expect(rig.generations.deliver(2)).toBe(false);
  });

  test("NaN fails its own request, and its blocks are not cached", () => {
    const rig = createRig();
    const poisoned = requestOf([...promptOf(9), POISON, ...promptOf(9)]);
    const [failed, other] = runAll(rig, poisoned, requestOf(promptOf(20, 1)));
    expect([failed.outcome.finish, other.outcome.finish]).toEqual(["error", "length"]);
    expect(runAll(rig, requestOf(promptOf(9)))[0].cachedTokens).toBe(0);
  });
});

describe("the prefix cache", () => {
  test("covers whole blocks, replies included, and leaves a token to compute", () => {
    const rig = createRig();
    const [first] = runAll(rig, requestOf(promptOf(16), { maxTokens: 9 }));
    const followUp = [...promptOf(16), ...first.outcome.tokens];
    const prompts = [promptOf(16), [...promptOf(11), 0, 0, 0], followUp, promptOf(16, 1)];
    const runs = runAll(rig, ...prompts.map((prompt) => requestOf(prompt)));
    expect(runs.map((run) => run.cachedTokens)).toEqual([12, 8, 24, 0]);
    expect([rig.total("prefixQueryTokens"), rig.total("prefixHitTokens")]).toEqual([16 + 16 + 14 + 25 + 16, 44]);
  });

  test("is shared only under one salt", () => {
    const rig = createRig();
    const cached = (cacheSalt?: string) => runAll(rig, requestOf(promptOf(9), { cacheSalt }))[0].cachedTokens;
    expect(["a", "b", undefined, "", "a", undefined].map(cached)).toEqual([0, 0, 0, 0, 8, 8]);
  });

  test("can be turned off", () => {
    const rig = createRig({ prefixCaching: false });
    runAll(rig, requestOf(promptOf(16)));
    expect(runAll(rig, requestOf(promptOf(16)))[0].cachedTokens).toBe(0);
  });

  test("evicts the end of the least recently used prefix first", () => {
    const rig = createRig({ blockCount: 8, maxModelLength: 32 });
    const cached = (length: number, variant: number) =>
      runAll(rig, requestOf(promptOf(length, variant), { maxTokens: 1 }))[0].cachedTokens;
    expect([cached(13, 0), cached(13, 1), cached(13, 0), cached(9, 2)]).toEqual([0, 0, 12, 0]);
    expect([cached(13, 0), cached(13, 1)]).toEqual([12, 8]);
  });

  test("choices of one long prompt compute it once, and do not hold up other prompts", () => {
    const rig = createRig({ limits: { tokens: 256 } });
    const choices = [1n, 2n, 3n, 4n].map((seed) => requestOf(promptOf(202), { maxTokens: 1, sampling: { seed } }));
    runAll(rig, ...choices, requestOf(promptOf(10, 1), { maxTokens: 1 }));
    expect(rig.device.steps.map((step) => step.join(" "))).toEqual(["0,202 0,10", "200,2 200,2 200,2"]);
  });

  test("streams that share a long prefix are neighbours in a step, however they arrived", () => {
    const rig = createRig({ limits: { tokens: 300 } });
    // The two prefixes start alike, as a chat template makes them.
    const prompts = [0, 1].map((tenant) => [...promptOf(20), ...promptOf(250 + 20 * tenant, tenant)]);
    runAll(rig, ...prompts.map((prompt) => requestOf(prompt)));
    runAll(rig, ...[0, 1, 0, 1].map((tenant) => requestOf(prompts[tenant], { maxTokens: 2 })));
    expect(rig.device.steps.at(-1)?.join(" ")).toBe("270,1 270,1 290,1 290,1");
  });

  test("a choice takes over when the one that it waited for is aborted", () => {
    const rig = createRig({ limits: { tokens: 256 } });
    const [first, second] = [1, 2].map(() => rig.start(requestOf(promptOf(200))));
    rig.turn();
    first.abort();
    rig.finish();
    expect(second.outcome).toEqual(reference(second.request));
  });

  test("equal blocks that were computed side by side are kept once", () => {
    const rig = createRig({ stepsInFlight: 1 });
    runAll(rig, requestOf(promptOf(17)), requestOf(promptOf(17)));
    expect(rig.reports[0].usedBlocks).toBe(4 + 2);
  });
});

describe("prompt logprobs", () => {
  test("skip the cache and stay within the logits budget", () => {
    const rig = createRig({ limits: { outputs: 8 } });
    runAll(rig, requestOf(promptOf(20), { maxTokens: 1 }));
    const [run] = runAll(rig, requestOf(promptOf(20), { maxTokens: 1, promptLogprobs: 2 }));
    expect(run.outcome.promptLogprobs).toHaveLength(19);
    expect(rig.device.steps.slice(1).join(" ")).toBe("0,8 8,8 16,4");
  });

  test("with no tokens to draw, compute only the rows that they need", () => {
    const rig = createRig();
    const scoring = { maxTokens: 0, promptLogprobs: 0 };
    runAll(rig, requestOf(promptOf(6), scoring), requestOf([1], scoring), requestOf(promptOf(6), { maxTokens: 0 }));
    expect(rig.device.rowsComputed).toBe(5);
  });
});

test("preemption takes the youngest, which resumes with the same tokens and logprobs", () => {
  const rig = createRig({ blockCount: 16, maxModelLength: 64 });
  const options = { maxTokens: 40, logprobs: 1, promptLogprobs: 1 };
  const requests = [0, 1, 2].map((variant) => requestOf(promptOf(10, variant), options));
  runAll(rig, ...requests);
  expect(rig.total("preemptions")).toBeGreaterThan(1);
  expect(rig.device.steps.slice(1, 40).map((step) => step[0])).toEqual(
    Array.from({ length: 39 }, (_, i) => [10 + i, 1]),
  );
});

test("a pipeline's steps share out the streams, and carry each drawn token", () => {
  const rig = createRig({ stages: 2 });
  runAll(rig, ...[0, 1, 2, 3].map((variant) => requestOf(promptOf(3, variant), { maxTokens: 6 })));
  expect(rig.device.steps.map((step) => step.length)).toEqual([4, ...Array(10).fill(2)]);
});
