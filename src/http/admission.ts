import type { Engine } from "../engine/api.js";
import type { Metrics, RefusalReason } from "../metrics/metrics.js";
import { ApiError } from "./errors.js";
import type { Exchange } from "./exchange.js";
import { MAX_OPEN_BODY_BYTES } from "./limits.js";

const REFUSALS: Record<RefusalReason, ApiError> = {
  overloaded: new ApiError(503, "The server's queue is full. Try again shortly."),
  draining: new ApiError(503, "The server is shutting down."),
  failed: new ApiError(503, "The engine has failed, and the server must be restarted."),
};

/** Bounds the work that the server holds. A request keeps its place until its reply is sent or its client leaves. */
export class Admission {
  readonly #engine: Engine;
  readonly #metrics: Metrics;
  readonly #capacity: number;
  readonly #open = new Set<Exchange>();
  #sequences = 0;
  #bodyBytes = 0;
  #drained: Promise<void> | undefined;
  #onEmpty: (() => void) | undefined;

  constructor(engine: Engine, metrics: Metrics, maxQueued: number) {
    this.#engine = engine;
    this.#metrics = metrics;
    this.#capacity = engine.info.maxSequences + maxQueued;
  }

  /** Why the server takes no work at all, if that is so. */
  get outage(): ApiError | undefined {
    const reason = this.#outageReason();
    return reason && REFUSALS[reason];
  }

  /** Counts bytes as they arrive. A length that is only announced costs nothing, so it must not shut others out. */
  holdBytes(exchange: Exchange, count: number): void {
    exchange.throwIfInterrupted();
    if (this.#bodyBytes + count > MAX_OPEN_BODY_BYTES) throw this.#refuse("overloaded");
    if (exchange.bodyBytes === 0) {
      exchange.onClose(() => {
        this.#bodyBytes -= exchange.bodyBytes;
      });
    }
    exchange.bodyBytes += count;
    this.#bodyBytes += count;
  }

  admit(exchange: Exchange, sequences: number): void {
    exchange.throwIfInterrupted();
    // An idle server takes a batch larger than its queue, which no retry could otherwise get in.
    const fits = this.#sequences + sequences <= this.#capacity || this.#open.size === 0;
    const refusal = this.#outageReason() ?? (fits ? undefined : "overloaded");
    if (refusal) throw this.#refuse(refusal);
    this.#open.add(exchange);
    this.#sequences += sequences;
    exchange.onClose(() => {
      this.#open.delete(exchange);
      this.#sequences -= sequences;
      if (this.#open.size === 0) this.#onEmpty?.();
    });
  }

  /** Refuses all new work, and resolves once no request is open. */
  drain(): Promise<void> {
    this.#drained ??= new Promise((resolve) => {
      this.#onEmpty = resolve;
      if (this.#open.size === 0) resolve();
    });
    return this.#drained;
  }

  interruptAll(): void {
    for (const exchange of this.#open) exchange.interrupt(REFUSALS.draining);
  }

  #refuse(reason: RefusalReason): ApiError {
    this.#metrics.refusals.inc({ reason });
    return REFUSALS[reason];
  }

  #outageReason(): RefusalReason | undefined {
    if (this.#engine.failure) return "failed";
    return this.#drained ? "draining" : undefined;
  }
}
