import type { Decoder } from "../layers/decoder.js";
import type { NativeDevice, ProgramId } from "../program/addon.js";
import { listProgramShapes, type ProgramShape, pickProgram } from "../program/buckets.js";
import type { DeviceMemory } from "../program/memory.js";
import { type BufferId, DTYPE_BYTES, type DType, type Op, type Tensor } from "../program/ops.js";
import { planArena } from "../program/planner.js";
import { Recorder } from "../program/recorder.js";
import { Header } from "../program/step-layout.js";
import { BUFFER_ALIGNMENT, denseTensor, roundUp, tensorBytes } from "../program/tensors.js";
import type { ModelPlan, StepRunner } from "./api.js";

function weightBytesOf(op: Op): number {
  if (op.op !== "linear") return 0;
  return (
    op.weight.rows * op.weight.columns * DTYPE_BYTES[op.weight.dtype] + (op.scales ? tensorBytes(op.scales.values) : 0)
  );
}

/** One rank's programs, recorded once, and the working memory that they share. */
export class Programs {
  readonly blockBytes: number;
  readonly weightBytes: number;
  private readonly shapes: ProgramShape[];
  private readonly recordings: Op[][];
  /** Each layer's cache. The recordings point at these objects, and `placeCaches` moves them. */
  private readonly caches: Tensor[];

  constructor(
    private readonly device: NativeDevice,
    private readonly memory: DeviceMemory,
    decoder: Decoder,
    plan: ModelPlan,
  ) {
    const cacheType: DType = plan.kvCache === "fp8" ? "f8" : plan.dtype;
    this.caches = decoder.layers.map(({ attention }) =>
      denseTensor(0, cacheType, 1, attention.cacheWidth * plan.blockSize),
    );
    this.blockBytes = this.caches.reduce((sum, cache) => sum + tensorBytes(cache), 0);

    // An output on a sequence's last possible row refers to the token after it.
    const history = memory.zeros("i32", plan.limits.sequences, plan.maxModelLength + 1);
    this.shapes = listProgramShapes(device.traits(), plan.limits, plan.eager);
    this.recordings = this.shapes.map((shape) => {
      const recorder = new Recorder(shape, plan.dtype, { history, caches: this.caches });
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
    const oneBlock = this.placeCaches(1, (bytes) => this.memory.bytes(bytes));
    this.device.release(this.compile(this.shapes.length - 1));
    this.device.free(oneBlock);
  }

  prepare(blockCount: number): StepRunner {
    const { device, shapes } = this;
    this.placeCaches(blockCount, (bytes) => device.allocate(bytes));
    const programs = shapes.map((_, index) => this.compile(index));
    // One launch each, so they need no graph.
    const samplers = this.recordings.map((ops) => device.compile(ops.slice(-1), { capture: false }));
    return {
      run: (step) => device.run((step[Header.samplesOnly] ? samplers : programs)[pickProgram(shapes, step)], step),
      wait: (results) => device.wait(results),
    };
  }

  private compile(index: number): ProgramId {
    return this.device.compile(this.recordings[index], { capture: this.shapes[index].capture });
  }

  private placeCaches(blockCount: number, allocate: (bytes: number) => BufferId): BufferId {
    let bytes = 0;
    for (const cache of this.caches) {
      Object.assign(cache, { rows: blockCount, offset: bytes });
      bytes += roundUp(tensorBytes(cache), BUFFER_ALIGNMENT);
    }
    const buffer = allocate(bytes);
    for (const cache of this.caches) cache.buffer = buffer;
    return buffer;
  }
}
