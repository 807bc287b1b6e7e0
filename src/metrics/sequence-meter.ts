import type { GenerationRequest } from "../engine/api.js";
import type { FinishReason, Metrics } from "./metrics.js";

/** Times one sequence from its submission on. Instants are `performance.now()` milliseconds. */
export class SequenceMeter {
  readonly #metrics: Metrics;
  readonly #arrival: number;
  readonly #request: GenerationRequest;
  #scheduled = performance.now();
  #queuedSeconds = 0;
  #first: number | undefined;
  #last = 0;
  #tokens = 0;

  constructor(metrics: Metrics, arrival: number, request: GenerationRequest) {
    this.#metrics = metrics;
    this.#arrival = arrival;
    this.#request = request;
  }

  leftQueue(queuedSeconds: number): void {
    this.#queuedSeconds = queuedSeconds;
    this.#scheduled += queuedSeconds * 1000;
  }

  output(tokens: number): void {
    const now = performance.now();
    if (this.#first === undefined) {
      this.#first = now;
      this.#metrics.firstToken.observe(seconds(this.#arrival, now));
    } else if (tokens > 0) {
      this.#metrics.tokenGap.observe(seconds(this.#last, now));
    }
    this.#last = now;
    this.#tokens += tokens;
    this.#metrics.generatedTokens.inc(tokens);
  }

  /** A sequence that was cut short is counted, but its lengths and times would skew the histograms. */
  finish(reason: FinishReason): void {
    const metrics = this.#metrics;
    metrics.finished.inc({ finished_reason: reason });
    if (reason === "abort" || reason === "error" || this.#first === undefined) return;
    const decodeSeconds = seconds(this.#first, this.#last);
    metrics.totalTime.observe(seconds(this.#arrival, this.#last));
    metrics.queueTime.observe(this.#queuedSeconds);
    metrics.prefillTime.observe(seconds(this.#scheduled, this.#first));
    metrics.decodeTime.observe(decodeSeconds);
    metrics.inferenceTime.observe(seconds(this.#scheduled, this.#last));
    if (this.#tokens > 1) metrics.meanTokenGap.observe(decodeSeconds / (this.#tokens - 1));
    metrics.promptLength.observe(this.#request.prompt.length);
    metrics.replyLength.observe(this.#tokens);
    metrics.maxTokens.observe(this.#request.maxTokens);
  }
}

function seconds(from: number, to: number): number {
  return Math.max(0, to - from) / 1000;
}
