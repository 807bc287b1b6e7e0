import type { NativeDevice, ProgramId } from "../program/addon.js";
import { type ProgramShape, pickProgram } from "../program/buckets.js";
import type { Op } from "../program/ops.js";

/** One computation, recorded at each of the shapes that its steps can have. */
export class ProgramSet {
  readonly recordings: Op[][];

  constructor(
    private readonly device: NativeDevice,
    private readonly shapes: readonly ProgramShape[],
    record: (shape: ProgramShape) => Op[],
  ) {
    this.recordings = shapes.map(record);
  }

  /** The largest shape needs the most scratch memory, which the back end keeps. */
  reserveScratch(): void {
    this.device.release(this.compileShape(this.shapes.length - 1));
  }

  /** Gives a function that picks the program that fits a step, and starts it. */
  compile(): (step: Int32Array) => void {
    const programs = this.shapes.map((_, index) => this.compileShape(index));
    return (step) => this.device.run(programs[pickProgram(this.shapes, step)], step);
  }

  private compileShape(index: number): ProgramId {
    return this.device.compile(this.recordings[index], { capture: this.shapes[index].capture });
  }
}
