import { type MessagePort, receiveMessageOnPort } from "node:worker_threads";
import type { SchedulerOptions } from "../engine/scheduler.js";
import { type StepDevice, StepLoop } from "../engine/step-loop.js";
import type { CacheSize, LoadedModel, ModelPlan, StepRunner } from "../model/api.js";
import { loadModel, measureModel } from "../model/load.js";
import {
  type CudaProbe,
  type DeviceOptions,
  type DeviceTraits,
  loadAddon,
  type NativeDevice,
} from "../program/addon.js";
import { Header, MAX_STEPS_IN_FLIGHT } from "../program/step-layout.js";
import { isAborted, Word, waitForChange } from "./control.js";
import { requireFit } from "./fit.js";
import { queueSteps } from "./queued-steps.js";
import { publishStep, receiveSteps } from "./step-channel.js";
import type { RankPlace } from "./topology.js";

export type DeviceMemory = ReturnType<NativeDevice["memory"]>;

export interface LoadReport extends Omit<LoadedModel, "prepare"> {
  traits: DeviceTraits;
  memoryBefore: DeviceMemory;
  memoryAfter: DeviceMemory;
}

export interface ServeOptions {
  stepsInFlight: number;
  /** The ring that carries steps from rank 0 to the others on its node. */
  steps: Int32Array[];
}

/** What the HTTP thread can ask of a rank's thread, in the order that it does. */
export class Rank {
  private device!: NativeDevice;
  private onCard = false;
  private model!: LoadedModel;
  private runner!: StepRunner;

  constructor(
    private readonly place: RankPlace,
    private readonly control: Int32Array,
    private readonly onProgress: (fraction: number) => void,
  ) {}

  probeCuda(): CudaProbe {
    return loadAddon().probeCuda();
  }

  createNcclId(library: string): Uint8Array {
    return loadAddon().createNcclId(library);
  }

  /** Apart from loading, which would stall the collectives of a rank on the same card that is still joining. */
  open(options: DeviceOptions): void {
    this.device = new (loadAddon().Device)({ ...options, abort: this.control });
    this.onCard = options.kind === "cuda";
  }

  async load(plan: ModelPlan, utilization: number): Promise<LoadReport> {
    const { device } = this;
    const { tensor, pipeline } = this.place;
    const traits = device.traits();
    const memoryBefore = device.memory();
    // Allocating until it fails would fill a card that others may be using. The host's pages cost nothing until written.
    if (this.onCard) {
      const { residentBytes, workingBytes } = await measureModel(plan, tensor, pipeline);
      requireFit(residentBytes + workingBytes, { name: traits.name, ...memoryBefore, utilization });
    }
    this.model = await loadModel(device, plan, tensor, this.onProgress, pipeline);
    const { prepare: _, ...report } = this.model;
    return { ...report, traits, memoryBefore, memoryAfter: device.memory() };
  }

  prepare(size: CacheSize): DeviceMemory {
    this.runner = this.model.prepare(size);
    return this.device.memory();
  }

  /** Rank 0: schedules and runs steps until the ranks are aborted. The thread's event loop never turns meanwhile. */
  lead(options: SchedulerOptions & ServeOptions, port: MessagePort, otherNodes?: MessagePort): void {
    const { control, model } = this;
    const { graphs } = this.device.traits();
    const runner = this.place.pipeline.size > 1 ? queueSteps(this.runner, graphs) : this.runner;
    const publish = (words: Int32Array): void => {
      otherNodes?.postMessage(words.slice());
      publishStep(control, options.steps, words);
    };
    const device: StepDevice = {
      run: (step): void => {
        publish(step);
        runner.run(step);
      },
      resume: (lateWords): void => {
        publish(lateWords);
        runner.resume(lateWords);
      },
      wait: (results): number => {
        const milliseconds = runner.wait(results);
        Atomics.add(control, Word.stepsCompleted, 1);
        return milliseconds;
      },
    };
    const sizes = { weightTraffic: model.weightTraffic, blockBytes: model.blockBytes, stateBytes: model.stateBytes };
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
  follow(steps: Int32Array[], reader: number): void {
    let inFlight = 0;
    let paused = false;
    for (const words of receiveSteps(this.control, steps, reader)) {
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
