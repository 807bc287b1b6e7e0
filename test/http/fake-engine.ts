import type * as api from "../../src/engine/api.js";

interface Sequence {
  request: api.GenerationRequest;
  listener: (event: api.GenerationEvent) => void;
  produced: number;
}

/** Token t has logprob -t/100 and rank 3; the alternatives are always "A", "B" and so on, at -0.001, -0.002, ... */
function score(token: number, count: number): api.TokenLogprobs {
  const top = Array.from({ length: count }, (_, index) => ({ token: 65 + index, logprob: -(index + 1) / 1000 }));
  return { token, logprob: -token / 100, rank: 3, top };
}

/** Every sequence says `script`, over and over. It steps by itself unless `paused`. */
export class FakeEngine implements api.Engine {
  info: api.EngineInfo = {
    vocabularySize: 264,
    maxModelLength: 512,
    maxSequences: 4,
    blockSize: 16,
    blockCount: 100,
    stateCount: 8,
    mostDrafts: 3,
    prefixCaching: true,
    ranks: [0, 1].map((rank) => ({ device: `card ${rank}`, usedMemoryBytes: 30 + rank, totalMemoryBytes: 80 })),
  };
  failure: api.EngineFailure | undefined;
  script = [120];
  tokensPerStep = 1;
  paused = false;
  readonly requests: api.GenerationRequest[] = [];
  readonly open = new Set<Sequence>();
  readonly #stepListeners: ((report: api.StepReport) => void)[] = [];
  readonly #failureListeners: ((failure: api.EngineFailure) => void)[] = [];
  #stepping = false;

  generate(request: api.GenerationRequest, listener: Sequence["listener"]) {
    const sequence = { request, listener, produced: 0 };
    this.requests.push(request);
    this.open.add(sequence);
    this.#schedule();
    return { abort: () => void this.open.delete(sequence) };
  }

  onStep(listener: (report: api.StepReport) => void) {
    this.#stepListeners.push(listener);
  }

  onFailure(listener: (failure: api.EngineFailure) => void) {
    this.#failureListeners.push(listener);
  }

  async close() {}

  resume() {
    this.paused = false;
    this.#schedule();
  }

  step() {
    for (const sequence of this.open) this.#send(sequence, this.#advance(sequence));
  }

  report(report: api.StepReport) {
    for (const listener of this.#stepListeners) listener(report);
  }

  failOldest(message: string) {
    const [oldest] = this.open;
    this.#send(oldest, { tokens: [], finish: { reason: "error", message } });
  }

  fail(failure: api.EngineFailure) {
    this.failure = failure;
    for (const listener of this.#failureListeners) listener(failure);
    while (this.open.size > 0) this.failOldest(failure.message);
  }

  #schedule() {
    if (this.#stepping || this.paused || this.open.size === 0) return;
    this.#stepping = true;
    setImmediate(() => {
      this.#stepping = false;
      if (!this.paused) this.step();
      this.#schedule();
    });
  }

  #send(sequence: Sequence, event: api.GenerationEvent) {
    if (event.finish) this.open.delete(sequence);
    sequence.listener(event);
  }

  #advance(sequence: Sequence) {
    const { prompt, maxTokens, stopTokens, logprobs, promptLogprobs } = sequence.request;
    const event: api.GenerationEvent = { tokens: [] };
    if (sequence.produced === 0) {
      const scores = promptLogprobs === undefined ? undefined : [...prompt].map((id) => score(id, promptLogprobs));
      event.prefill = { cachedTokens: prompt.length >> 1, queuedSeconds: 0.002, promptLogprobs: scores?.slice(1) };
    }
    while (event.tokens.length < this.tokensPerStep && sequence.produced < maxTokens && !event.finish) {
      const token = this.script[sequence.produced++ % this.script.length];
      event.tokens.push(token);
      if (stopTokens.includes(token)) event.finish = { reason: "stop" };
    }
    if (sequence.produced === maxTokens) event.finish ??= { reason: "length" };
    if (logprobs !== undefined) event.logprobs = event.tokens.map((token) => score(token, logprobs));
    return event;
  }
}
