import type { ModelPlan, ModelSource } from "../../src/model/api.js";
import type { DeviceTraits, NativeDevice } from "../../src/program/addon.js";
import type { Op } from "../../src/program/ops.js";

export const GPU_TRAITS = {
  name: "listing",
  kernels: "none",
  fp8Activations: true,
  wideActivationRows: 16,
  graphs: true,
};

export const TEST_CACHES = { blockCount: 10, stateCount: 1, maxModelLength: 128 };

export function testPlan(source: ModelSource, changes: Partial<ModelPlan> = {}): ModelPlan {
  const limits = { tokens: 64, sequences: 4, outputs: 64, words: 4096 };
  const cache = { kvCache: "auto", blockSize: 16, maxModelLength: 128 } as const;
  return { source, dtype: "f32", quantize: false, ...cache, limits, eager: false, ...changes };
}

/** Computes nothing, and lists what it is asked to do. */
export class ListingDevice implements NativeDevice {
  readonly bufferBytes: number[] = [];
  readonly programs = new Map<number, { ops: Op[]; capture: boolean }>();
  readonly uploadBytes: number[] = [];
  lastRun = -1;
  private nextProgram = 0;

  constructor(
    readonly traits: () => DeviceTraits = () => GPU_TRAITS,
    private readonly totalBytes = 2 ** 40,
  ) {}

  memory = () => ({ freeBytes: this.totalBytes, totalBytes: this.totalBytes });
  allocate = (bytes: number) => this.bufferBytes.push(bytes) - 1;
  allocateMatrix = () => this.allocate(0);
  pin = () => {};
  free = () => {};
  upload = (_buffer: number, _offset: number, source: ArrayBufferView) => this.uploadBytes.push(source.byteLength);
  download = () => {};
  release = (program: number) => this.programs.delete(program);
  wait = () => 0;
  close = () => {};

  compile(ops: readonly Op[], { capture }: { capture: boolean }) {
    this.programs.set(this.nextProgram, { ops: [...ops], capture });
    return this.nextProgram++;
  }

  run(program: number) {
    this.lastRun = program;
  }
}
