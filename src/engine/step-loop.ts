import { RESULT_WORDS } from "../program/step-layout.js";
import type { GenerationRequest, StepReport } from "./api.js";
import type { Batch } from "./batch.js";
import { Scheduler, type SchedulerOptions } from "./scheduler.js";
import { encodeStep } from "./step-encoder.js";

export type Command =
  { kind: "add"; id: number; request: GenerationRequest; submittedAt: number } | { kind: "abort"; id: number };

/** The one message that a step sends to the HTTP thread. */
export interface Update {
  /** As journal.ts describes. */
  entries: Int32Array;
  report: StepReport;
}

export interface StepDevice {
  /** Copies the step and starts it. */
  run(step: Int32Array): void;
  /** Waits for the oldest step, copies out its results, and returns the milliseconds that it took. */
  wait(results: Int32Array): number;
}

export interface StepLoopOptions extends SchedulerOptions {
  /** 2 keeps a device busy while the host works. 1 suits a device whose `run` returns when the step is done. */
  stepsInFlight: number;
  weightBytes: number;
  blockBytes: number;
}

/** Drives a device from the scheduler. */
export class StepLoop {
  private readonly scheduler: Scheduler;
  private readonly inFlight: Batch[] = [];
  private readonly step: Int32Array;
  private readonly results: Int32Array;
  private unreportedCommands = false;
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
    if (command.kind === "add") this.scheduler.add(command.id, command.request, command.submittedAt);
    else this.scheduler.abort(command.id);
    this.unreportedCommands = true;
  }

  /** Starts a step, completes one, or both. Returns false when there is nothing to do until the next command. */
  turn(): boolean {
    this.countedUntil ??= process.uptime();
    const batch = this.scheduler.schedule();
    if (batch.tokens > 0) {
      this.device.run(encodeStep(batch, this.step));
      if (this.inFlight.push(batch) < this.options.stepsInFlight) return true;
    }
    const oldest = this.inFlight.shift();
    if (oldest) {
      this.complete(oldest, this.countedUntil);
      return true;
    }
    if (this.unreportedCommands) this.report({ tokens: 0, deviceSeconds: 0, hostGapSeconds: 0, bytesRead: 0 });
    this.countedUntil = undefined;
    return false;
  }

  private complete(batch: Batch, countedUntil: number): void {
    const deviceSeconds = this.device.wait(this.results) / 1000;
    const hostGapSeconds = Math.max(0, process.uptime() - countedUntil - deviceSeconds);
    this.countedUntil = countedUntil + hostGapSeconds + deviceSeconds;
    this.scheduler.complete(batch, this.results);
    const bytesRead = this.options.weightBytes + batch.blocksRead * this.options.blockBytes;
    this.report({ tokens: batch.tokens, deviceSeconds, hostGapSeconds, bytesRead });
  }

  private report(step: Pick<StepReport, "tokens" | "deviceSeconds" | "hostGapSeconds" | "bytesRead">): void {
    this.unreportedCommands = false;
    this.send({ entries: this.scheduler.journal.take(), report: Object.assign(this.scheduler.report(), step) });
  }
}
