import assert from "node:assert/strict";
import type {
  Constraint,
  GenerationEvent,
  GenerationRequest,
  SamplingParameters,
  StepReport,
} from "../../src/engine/api.js";
import { stepLimits } from "../../src/engine/batch.js";
import type { DraftOptions } from "../../src/engine/draft-policy.js";
import { Generations } from "../../src/engine/generations.js";
import type { MaskChannel } from "../../src/engine/mask-channel.js";
import { type Command, StepLoop } from "../../src/engine/step-loop.js";
import type { StepLimits } from "../../src/program/step-layout.js";
import { FakeDevice, maskAfter, POISON, reference, VOCABULARY } from "./fake-device.js";

export function requestOf(
  prompt: number[],
  rest: Partial<Omit<GenerationRequest, "sampling">> & { sampling?: Partial<SamplingParameters> } = {},
): GenerationRequest {
  const neutral = { temperature: 0, topP: 1, topK: 0, minP: 0, seed: 0n, logitBias: new Map() };
  const sampling = { ...neutral, repetitionPenalty: 1, presencePenalty: 0, frequencyPenalty: 0, ...rest.sampling };
  return { prompt: Int32Array.from(prompt), maxTokens: 5, minTokens: 0, stopTokens: [], ...rest, sampling };
}

/** Prompts with different `variant`s (up to 10) differ from their first token on. */
export const promptOf = (length: number, variant = 0) =>
  Array.from({ length }, (_, i) => (variant + i * i + (i >> 3)) % POISON);

export interface RigOptions {
  maxModelLength?: number;
  blockSize?: number;
  blockCount?: number;
  stateCount?: number;
  stages?: number;
  drafts?: Partial<DraftOptions>;
  prefixCaching?: boolean;
  stepsInFlight?: number;
  limits?: Partial<StepLimits>;
}

/** The engine's two halves and a fake device on one thread, with the test deciding when each gets a turn. */
export function createRig(settings: RigOptions = {}) {
  const { maxModelLength = 400, blockSize = 4, blockCount = 1000, prefixCaching = true, stepsInFlight = 2 } = settings;
  const { tokens = 64, sequences = 8 } = settings.limits ?? {};
  const fitted = stepLimits({ tokens, sequences, maxModelLength, blockSize, vocabularySize: VOCABULARY });
  const limits = { ...fitted, ...settings.limits };
  const { stateCount = 0, stages } = settings;
  const drafts = settings.drafts && { most: 4, adaptive: false, recurrent: false, freeRows: 64, ...settings.drafts };
  const caches = { blockSize, blockCount, stateCount, prefixCaching };
  const options = {
    limits,
    ...caches,
    stages,
    drafts,
    stepsInFlight,
    weightTraffic: { fixedBytes: 1000, routedBytes: 0, chosenShare: 0 },
    blockBytes: 10,
    stateBytes: stateCount > 0 ? 100 : 0,
  };
  const device = new FakeDevice(options, maxModelLength);
  const commands: Command[] = [];
  const reports: StepReport[] = [];
  const doorbell = new Int32Array(new SharedArrayBuffer(4));
  const generations = new Generations((command) => commands.push(command), VOCABULARY, doorbell);
  const followers: { channel: MaskChannel; lag: number; waited: number }[] = [];
  const loop = new StepLoop(options, device, ({ entries, report }) => {
    generations.read(entries);
    reports.push(report);
    answerMasks();
  });

  /** Returns whether a mask was still owed. */
  function answerMasks() {
    const owing = followers.filter(
      ({ channel }) => !channel.closed && !channel.failed && !channel.hasMask(channel.posted),
    );
    for (const follower of owing) {
      if (follower.waited++ < follower.lag) continue;
      const { channel } = follower;
      follower.waited = 0;
      channel.memory.mask[0] = maskAfter(channel.memory.tokens.subarray(0, channel.posted));
      channel.answer(channel.posted);
    }
    return owing.length > 0;
  }

  function turn({ deliver = true } = {}) {
    for (const command of commands.splice(0)) loop.accept(command);
    const owed = answerMasks();
    const busy = loop.turn() || owed;
    if (deliver) generations.deliver();
    return busy;
  }

  return {
    device,
    reports,
    generations,
    turn,
    followers,
    /** Its masks are `maskAfter`'s, and each lets `lag` chances to answer go by. */
    constraint: (lag: number): Constraint => ({
      endTokens: [],
      follow: (channel) => followers.push({ channel, lag, waited: 0 }),
    }),
    total: (field: Exclude<keyof StepReport, "speculation">) => reports.reduce((sum, report) => sum + report[field], 0),
    draftTotals() {
      const counts = reports.flatMap((report) => report.speculation ?? []);
      const sum = (values: number[]) => values.reduce((total, value) => total + value, 0);
      const accepted = sum(counts.flatMap((count) => count.accepted));
      return { accepted, rejected: sum(counts.map((count) => count.draftTokens)) - accepted };
    },
    /** Runs until idle, and requires that nothing is still held. */
    finish() {
      for (let turns = 0; turn() || commands.length > 0; turns++) assert.ok(turns < 100_000, "it never finishes");
      const { running = 0, waiting = 0, usedBlocks = 0, usedStates = 0 } = reports.at(-1) ?? {};
      assert.deepEqual([running, waiting, usedBlocks, usedStates, device.queue.length], [0, 0, 0, 0, 0]);
      assert.ok(
        followers.every(({ channel }) => channel.closed),
        "a mask channel is left open",
      );
    },
    start(request: GenerationRequest) {
      const events: GenerationEvent[] = [];
      let over = false;
      const generation = generations.start(request, (event) => {
        assert.ok(!over, "an event follows the end");
        assert.ok(event.tokens.length > 0 || event.finish, "an event is empty");
        assert.equal(event.prefill !== undefined, events.length === 0 && event.finish?.reason !== "error");
        over = event.finish !== undefined;
        events.push(event);
      });
      return {
        request,
        events,
        abort() {
          over = true;
          generation.abort();
        },
        get cachedTokens() {
          return events[0].prefill?.cachedTokens;
        },
        /** In the shape of `reference`. */
        get outcome() {
          return {
            tokens: events.flatMap((event) => event.tokens),
            logprobs: events.flatMap((event) => event.logprobs ?? []),
            promptLogprobs: events[0]?.prefill?.promptLogprobs,
            finish: events.at(-1)?.finish?.reason,
          };
        },
      };
    },
  };
}

/** Runs the requests together, and holds each to the reference. */
export function runAll(rig: ReturnType<typeof createRig>, ...requests: GenerationRequest[]) {
  const runs = requests.map(rig.start);
  rig.finish();
  for (const run of runs) assert.deepEqual(run.outcome, reference(run.request));
  return runs;
}
