import type { Decoder } from "../layers/decoder.js";
import type { Shard } from "../layers/shard.js";
import type { NativeDevice, ProgramId } from "../program/addon.js";
import { listProgramShapes, type ProgramShape, pickProgram } from "../program/buckets.js";
import type { Op } from "../program/ops.js";
import { planArena } from "../program/planner.js";
import { Recorder } from "../program/recorder.js";
import { matrixBytes, tensorBytes } from "../program/tensors.js";
import type { ModelPlan, StepRunner } from "./api.js";

function weightBytesOf(op: Op): number {
  if (op.op !== "linear") return 0;
  return matrixBytes(op.weight) + (op.scales ? tensorBytes(op.scales.values) : 0);
}

/** One rank's programs, recorded once, and the working memory that they share. */
export class Programs {
  readonly weightBytes: number;
  private readonly shapes: ProgramShape[];
  private readonly recordings: Op[][];
  constructor(
    private readonly device: NativeDevice,
    private readonly shard: Shard,
    decoder: Decoder,
    plan: ModelPlan,
  ) {
    const { memory } = shard; // An output on a sequence's last possible row refers to the token after it.
    const history = memory.zeros("i32", plan.limits.sequences, plan.maxModelLength + 1);
    this.shapes = listProgramShapes(device.traits(), plan.limits, plan.eager);
    this.recordings = this.shapes.map((shape) => {
      const recorder = new Recorder(shape, plan.dtype, history);
      decoder.forward(recorder);
      return recorder.finish();
    });
    this.weightBytes = this.recordings[0].reduce((sum, op) => sum + weightBytesOf(op), 0);

    const plans = this.recordings.map(planArena);
    const arena = memory.bytes(Math.max(...plans.map(({ bytes }) => bytes)));
    for (const { place } of plans) place(arena);
  }

  /** Makes the back end take its scratch memory now, so that what is free afterwards can all go to the cache. */
  reserveScratch(): void {
    const { memory, cache, states } = this.shard;
    const smallest = [cache.pool, states].map((pool) => pool.place(1, (bytes) => memory.bytes(bytes)));
    this.device.release(this.compile(this.shapes.length - 1));
    for (const buffer of smallest) if (buffer !== undefined) this.device.free(buffer);
  }

  prepare(blockCount: number, stateCount: number): StepRunner {
    const { device, shapes } = this;
    this.shard.cache.pool.place(blockCount, (bytes) => device.allocate(bytes));
    this.shard.states.place(stateCount, (bytes) => device.allocate(bytes));
    const programs = shapes.map((_, index) => this.compile(index));
    return {
      run: (step) => device.run(programs[pickProgram(shapes, step)], step),
      resume: (lateWords) => device.resume(lateWords),
      wait: (results) => device.wait(results),
    };
  }

  private compile(index: number): ProgramId {
    return this.device.compile(this.recordings[index], { capture: this.shapes[index].capture });
  }
}
