import { RESULT_WORDS } from "../program/step-layout.js";
import { type WeightTraffic, weightBytesRead } from "../program/weight-traffic.js";
import type { GenerationRequest, StepReport } from "./api.js";
import type { Batch } from "./batch.js";
import { MaskChannel, type MaskMemory } from "./mask-channel.js";
import { Scheduler, type SchedulerOptions } from "./scheduler.js";
import { encodeMasks, encodeStep } from "./step-encoder.js";

export type Command =
  | { kind: "add"; id: number; request: GenerationRequest; masks?: MaskMemory; submittedAt: number }
  | { kind: "abort"; id: number };

/** The one message that a step sends to the HTTP thread. */
export interface Update {
  /** As journal.ts describes. */
  entries: Int32Array;
  report: StepReport;
}

export interface StepDevice {
  /** Copies the step and starts it. */
  run(step: Int32Array): void;
  /** Gives the newest step its masks, without which it does not sample. */
  resume(lateWords: Int32Array): void;
  /** Waits for the oldest step, copies out its results, and returns the milliseconds that it took. */
  wait(results?: Int32Array): number;
}

export interface StepLoopOptions extends SchedulerOptions {
  /** 2 keeps a device busy while the host works. 1 suits a device whose `run` returns when the step is done. */
  stepsInFlight: number;
  weightTraffic: WeightTraffic;
  blockBytes: number;
  stateBytes: number;
}

/** Masks are waited for while the forward pass hides the wait: for this share of the shortest recent step. */
const MASK_SHARE_OF_STEP = 0.8;
/** About what waking another thread, and being woken by it, takes. */
const LEAST_MASK_WAIT_MS = 0.25;
/** In a step of one sequence, the wait holds up only requests that arrive meanwhile. */
const LONE_MASK_WAIT_MS = 2;
/** How fast the shortest recent step is forgotten, per step. */
const STEP_TIME_GROWTH = 1.05;

/** Drives a device from the scheduler. */
export class StepLoop {
  private readonly scheduler: Scheduler;
  private readonly inFlight: Batch[] = [];
  private readonly step: Int32Array;
  private readonly results: Int32Array;
  private unreportedCommands = false;
  private shortestStepMs = Infinity;
  /** The uptime until which the device's time has been counted as work or gap; undefined while there is no work. */
  private countedUntil: number | undefined;

  constructor(
    private readonly options: StepLoopOptions,
    private readonly device: StepDevice,
    private readonly send: (update: Update) => void,
  ) {
    this.scheduler = new Scheduler(options);
    this.step = new Int32Array(options.limits.words);
    this.results = new Int32Array(options.limits.outputs * RESULT_WORDS);
  }

  accept(command: Command): void {
    if (command.kind === "abort") this.scheduler.abort(command.id);
    else {
      const masks = command.masks && new MaskChannel(command.masks);
      this.scheduler.add(command.id, command.request, command.submittedAt, masks);
    }
    this.unreportedCommands = true;
  }

  /** Starts a step, completes one, or both. Returns false when there is nothing to do until the next command or mask. */
  turn(): boolean {
    this.countedUntil ??= process.uptime();
    const batch = this.scheduler.schedule();
    if (batch.tokens > 0) {
      const started = performance.now();
      this.device.run(encodeStep(batch, this.step));
      if (batch.masked.length > 0) this.supplyMasks(batch, started);
      if (this.inFlight.push(batch) < this.options.stepsInFlight) return true;
    }
    const oldest = this.inFlight.shift();
    if (oldest) {
      this.complete(oldest);
      return true;
    }
    if (this.unreportedCommands || !this.scheduler.journal.isEmpty) {
      this.report({ tokens: 0, deviceSeconds: 0, hostGapSeconds: 0, bytesRead: 0 });
    }
    this.countedUntil = undefined;
    return false;
  }

  /** A mask needs the previous step's token, so it is computed while this step's forward pass runs. */
  private supplyMasks(batch: Batch, started: number): void {
    let forwardStart = started;
    // A pipeline schedules a sequence only once its last token is known, so its earlier steps can stay in flight.
    for (const earlier of (this.options.stages ?? 1) > 1 ? [] : this.inFlight.splice(0)) {
      this.complete(earlier);
      forwardStart = performance.now();
    }
    const hiddenMs = Number.isFinite(this.shortestStepMs) ? MASK_SHARE_OF_STEP * this.shortestStepMs : 0;
    const leastMs = batch.chunks.length > 1 ? LEAST_MASK_WAIT_MS : LONE_MASK_WAIT_MS;
    this.scheduler.collectMasks(batch, Math.max(forwardStart + hiddenMs, performance.now() + leastMs));
    this.device.resume(encodeMasks(batch, this.step));
  }

  private complete(batch: Batch): void {
    const countedUntil = this.countedUntil as number;
    const stepMs = this.device.wait(this.results);
    this.shortestStepMs = Math.min(stepMs, STEP_TIME_GROWTH * this.shortestStepMs);
    const deviceSeconds = stepMs / 1000;
    const hostGapSeconds = Math.max(0, process.uptime() - countedUntil - deviceSeconds);
    this.countedUntil = countedUntil + hostGapSeconds + deviceSeconds;
    this.scheduler.complete(batch, this.results, stepMs);
    const { weightTraffic, blockBytes, stateBytes } = this.options;
    const bytesRead =
      weightBytesRead(weightTraffic, batch.tokens) + batch.blocksRead * blockBytes + batch.chunks.length * stateBytes;
    this.report({ tokens: batch.tokens, deviceSeconds, hostGapSeconds, bytesRead });
  }

  private report(step: Pick<StepReport, "tokens" | "deviceSeconds" | "hostGapSeconds" | "bytesRead">): void {
    this.unreportedCommands = false;
    this.send({ entries: this.scheduler.journal.take(), report: Object.assign(this.scheduler.report(), step) });
  }
}
