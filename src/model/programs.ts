import type { Drafter } from "../drafters/drafter.js";
import type { Decoder } from "../layers/decoder.js";
import type { Shard } from "../layers/shard.js";
import type { NativeDevice } from "../program/addon.js";
import { listProgramShapes } from "../program/buckets.js";
import { type BufferId, DTYPE_BYTES } from "../program/ops.js";
import { planArena } from "../program/planner.js";
import { Recorder } from "../program/recorder.js";
import type { StepLimits } from "../program/step-layout.js";
import { denseTensor } from "../program/tensors.js";
import { type WeightTraffic, weightTrafficOf } from "../program/weight-traffic.js";
import type { CacheSize, ModelPlan, StepRunner } from "./api.js";
import { passLimits, withPasses } from "./passes.js";
import { ProgramSet } from "./program-set.js";
import { estimateScratch } from "./scratch.js";

/** One rank's programs, recorded once, and the working memory that they share. */
export class Programs {
  readonly weightTraffic: WeightTraffic;
  readonly positionBytes: number;
  readonly scratchBytes: number;
  /** The recordings point at this object, which gets its memory once the context is known. */
  private readonly history = denseTensor(0, "i32", 1, 1);
  private readonly model: ProgramSet;
  /** A drafter's last pass, if it has passes, and then its other passes, if they differ. */
  private readonly passes: ProgramSet[] = [];

  constructor(
    private readonly device: NativeDevice,
    private readonly shard: Shard,
    decoder: Decoder,
    private readonly plan: ModelPlan,
    drafter?: Drafter,
  ) {
    const { memory } = shard;
    this.model = this.record(plan.limits, (recorder) => {
      const streams = decoder.forward(recorder);
      drafter?.follow(recorder, streams);
    });
    const { draft, prepareNext } = drafter ?? {};
    if (draft) this.passes.push(this.record(passLimits(plan.limits), draft));
    if (draft && prepareNext) this.passes.push(this.record(passLimits(plan.limits), draft, prepareNext));
    const [ops] = this.model.recordings;
    this.weightTraffic = weightTrafficOf(ops);
    this.scratchBytes = estimateScratch(this.model.recordings.flat());
    const keepsHistory = ops.some((op) => "history" in op);
    this.positionBytes = keepsHistory ? plan.limits.sequences * DTYPE_BYTES.i32 : 0;

    const plans = [this.model, ...this.passes].flatMap((set) => set.recordings.map(planArena));
    const arena = memory.bytes(Math.max(...plans.map(({ bytes }) => bytes)));
    for (const { place } of plans) place(arena);
  }

  /** Makes the back end take its scratch memory now, so that what is free afterwards can all go to the cache. */
  reserveScratch(): void {
    const { memory, cache, states } = this.shard;
    const smallest = [cache.pool, states].map((pool) => pool.place(1, (bytes) => memory.bytes(bytes)));
    smallest.push(this.placeHistory(1, (bytes) => memory.bytes(bytes)));
    for (const set of [this.model, ...this.passes]) set.reserveScratch();
    for (const buffer of smallest) if (buffer !== undefined) this.device.free(buffer);
  }

  prepare({ blockCount, stateCount, maxModelLength }: CacheSize): StepRunner {
    const { device } = this;
    this.shard.cache.pool.place(blockCount, (bytes) => device.allocate(bytes));
    this.shard.states.place(stateCount, (bytes) => device.allocate(bytes));
    this.placeHistory(maxModelLength, (bytes) => device.allocate(bytes));
    const runner: StepRunner = {
      run: this.model.compile(),
      resume: (lateWords) => device.resume(lateWords),
      wait: (results) => device.wait(results),
    };
    const [lastPass, otherPass = lastPass] = this.passes.map((set) => set.compile());
    return lastPass
      ? withPasses(runner, this.plan.limits, (pass, last) => (last ? lastPass : otherPass)(pass))
      : runner;
  }

  /** An output on a sequence's last possible row refers to the token after it. */
  private placeHistory(context: number, allocate: (bytes: number) => BufferId): BufferId | undefined {
    if (this.positionBytes === 0) return undefined;
    const buffer = allocate(this.positionBytes * (context + 1));
    Object.assign(this.history, denseTensor(buffer, "i32", this.plan.limits.sequences, context + 1));
    return buffer;
  }

  private record(limits: StepLimits, ...parts: ((recorder: Recorder) => void)[]): ProgramSet {
    const { device, plan } = this;
    return new ProgramSet(device, listProgramShapes(device.traits(), limits, plan.eager), (shape) => {
      const recorder = new Recorder(shape, plan.dtype, this.history);
      for (const part of parts) part(recorder);
      return recorder.finish();
    });
  }
}
