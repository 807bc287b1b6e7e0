import type { Decoder } from "../layers/decoder.js";
import type { Shard } from "../layers/shard.js";
import type { NativeDevice, ProgramId } from "../program/addon.js";
import { listProgramShapes, type ProgramShape, pickProgram } from "../program/buckets.js";
import { type BufferId, DTYPE_BYTES, type Op } from "../program/ops.js";
import { planArena } from "../program/planner.js";
import { Recorder } from "../program/recorder.js";
import { denseTensor } from "../program/tensors.js";
import { type WeightTraffic, weightTrafficOf } from "../program/weight-traffic.js";
import type { ModelPlan, StepRunner } from "./api.js";

/** One rank's programs, recorded once, and the working memory that they share. */
export class Programs {
  readonly weightTraffic: WeightTraffic;
  readonly positionBytes: number;
  /** The recordings point at this object, which gets its memory once the context is known. */
  private readonly history = denseTensor(0, "i32", 1, 1);
  private readonly shapes: ProgramShape[];
  private readonly recordings: Op[][];

  constructor(
    private readonly device: NativeDevice,
    private readonly shard: Shard,
    decoder: Decoder,
    private readonly plan: ModelPlan,
  ) {
    const { memory } = shard;
    this.shapes = listProgramShapes(device.traits(), plan.limits, plan.eager);
    this.recordings = this.shapes.map((shape) => {
      const recorder = new Recorder(shape, plan.dtype, this.history);
      decoder.forward(recorder);
      return recorder.finish();
    });
    this.weightTraffic = weightTrafficOf(this.recordings[0]);
    const keepsHistory = this.recordings[0].some((op) => "history" in op);
    this.positionBytes = keepsHistory ? plan.limits.sequences * DTYPE_BYTES.i32 : 0;

    const plans = this.recordings.map(planArena);
    const arena = memory.bytes(Math.max(...plans.map(({ bytes }) => bytes)));
    for (const { place } of plans) place(arena);
  }

  /** Makes the back end take its scratch memory now, so that what is free afterwards can all go to the cache. */
  reserveScratch(): void {
    const { memory, cache, states } = this.shard;
    const smallest = [cache.pool, states].map((pool) => pool.place(1, (bytes) => memory.bytes(bytes)));
    smallest.push(this.placeHistory(1, (bytes) => memory.bytes(bytes)));
    this.device.release(this.compile(this.shapes.length - 1));
    for (const buffer of smallest) if (buffer !== undefined) this.device.free(buffer);
  }

  prepare(blockCount: number, stateCount: number, maxModelLength: number): StepRunner {
    const { device, shapes } = this;
    this.shard.cache.pool.place(blockCount, (bytes) => device.allocate(bytes));
    this.shard.states.place(stateCount, (bytes) => device.allocate(bytes));
    this.placeHistory(maxModelLength, (bytes) => device.allocate(bytes));
    const programs = shapes.map((_, index) => this.compile(index));
    return {
      run: (step) => device.run(programs[pickProgram(shapes, step)], step),
      resume: (lateWords) => device.resume(lateWords),
      wait: (results) => device.wait(results),
    };
  }

  /** An output on a sequence's last possible row refers to the token after it. */
  private placeHistory(context: number, allocate: (bytes: number) => BufferId): BufferId | undefined {
    if (this.positionBytes === 0) return undefined;
    const buffer = allocate(this.positionBytes * (context + 1));
    Object.assign(this.history, denseTensor(buffer, "i32", this.plan.limits.sequences, context + 1));
    return buffer;
  }

  private compile(index: number): ProgramId {
    return this.device.compile(this.recordings[index], { capture: this.shapes[index].capture });
  }
}
