import { type MessagePort, receiveMessageOnPort } from "node:worker_threads";
import type { SchedulerOptions } from "../engine/scheduler.js";
import { type StepDevice, StepLoop } from "../engine/step-loop.js";
import type { LoadedModel, ModelPlan, StepRunner } from "../model/api.js";
import { loadModel } from "../model/load.js";
import {
  type CudaProbe,
  type DeviceOptions,
  type DeviceTraits,
  loadAddon,
  type NativeDevice,
} from "../program/addon.js";
import { Header, MAX_STEPS_IN_FLIGHT } from "../program/step-layout.js";
import { isAborted, Word, waitForChange } from "./control.js";
import { publishStep, receiveSteps } from "./step-channel.js";

export type DeviceMemory = ReturnType<NativeDevice["memory"]>;

export interface LoadReport extends Omit<LoadedModel, "prepare"> {
  traits: DeviceTraits;
  memoryBefore: DeviceMemory;
  memoryAfter: DeviceMemory;
}

export interface ServeOptions {
  stepsInFlight: number;
  /** The ring that carries steps from rank 0 to the others. */
  steps: Int32Array;
}

/** What the HTTP thread can ask of a rank's thread, in the order that it does. */
export class Rank {
  private device?: NativeDevice;
  private model!: LoadedModel;
  private runner!: StepRunner;

  constructor(
    private readonly group: { rank: number; size: number },
    private readonly control: Int32Array,
    private readonly onProgress: (fraction: number) => void,
  ) {}

  probeCuda(): CudaProbe {
    return loadAddon().probeCuda();
  }

  createNcclId(library: string): Uint8Array {
    return loadAddon().createNcclId(library);
  }

  async load(options: DeviceOptions, plan: ModelPlan): Promise<LoadReport> {
    const device = new (loadAddon().Device)({ ...options, abort: this.control });
    this.device = device;
    const memoryBefore = device.memory();
    this.model = await loadModel(device, plan, this.group, this.onProgress);
    const { blockBytes, stateBytes, weightBytes, notes } = this.model;
    return {
      blockBytes,
      stateBytes,
      weightBytes,
      notes,
      traits: device.traits(),
      memoryBefore,
      memoryAfter: device.memory(),
    };
  }

  prepare(blockCount: number, stateCount: number): DeviceMemory {
    this.runner = this.model.prepare(blockCount, stateCount);
    return (this.device as NativeDevice).memory();
  }

  /** Rank 0: schedules and runs steps until the ranks are aborted. The thread's event loop never turns meanwhile. */
  lead(options: SchedulerOptions & ServeOptions, port: MessagePort): void {
    const { control, runner, model } = this;
    const device: StepDevice = {
      run: (step): void => {
        if (this.group.size > 1) publishStep(control, options.steps, step);
        runner.run(step);
      },
      resume: (lateWords): void => {
        if (this.group.size > 1) publishStep(control, options.steps, lateWords);
        runner.resume(lateWords);
      },
      wait: (results): number => {
        const milliseconds = runner.wait(results);
        Atomics.add(control, Word.stepsCompleted, 1);
        return milliseconds;
      },
    };
    const sizes = { weightBytes: model.weightBytes, blockBytes: model.blockBytes };
    const loop = new StepLoop({ ...options, ...sizes }, device, (update) => port.postMessage(update));
    while (!isAborted(control)) {
      const doorbell = Atomics.load(control, Word.doorbell);
      for (let mail = receiveMessageOnPort(port); mail; mail = receiveMessageOnPort(port)) loop.accept(mail.message);
      if (loop.turn()) continue;
      Atomics.store(control, Word.idleAt, doorbell);
      waitForChange(control, Word.doorbell, doorbell);
    }
  }

  /** Any other rank: runs the same steps, and waits for one only when the device can take no more. */
  follow(steps: Int32Array): void {
    let inFlight = 0;
    let paused = false;
    for (const words of receiveSteps(this.control, steps, this.group.rank)) {
      if (paused) this.runner.resume(words);
      else this.runner.run(words);
      paused = !paused && words[Header.lateWords] > 0;
      if (paused || ++inFlight < MAX_STEPS_IN_FLIGHT) continue;
      this.runner.wait();
      inFlight--;
    }
  }

  close(): void {
    this.device?.close();
  }
}
