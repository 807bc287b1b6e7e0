import { randomInt } from "node:crypto";
import type { Constraint, Generation, GenerationEvent, GenerationRequest } from "../../engine/api.js";
import { SequenceMeter } from "../../metrics/sequence-meter.js";
import { ApiError } from "../errors.js";
import { CLIENT_GONE, type Exchange } from "../exchange.js";
import { roundMs, toApiError } from "../request-log.js";
import type { Service } from "../service.js";
import { Choice } from "./choice.js";
import type { Delta, Prompt, Task, Usage } from "./task.js";

/** Gets deltas, then exactly one call of `end` or `fail`. */
export interface DeltaSink {
  delta(delta: Delta): void;
  end(usage: Usage): void;
  fail(error: ApiError): void;
}

interface Sequence {
  choice: Choice;
  meter: SequenceMeter;
  generation: Generation;
}

/** Odd and large, so that the choices of nearby seeds do not coincide. */
const SEED_STRIDE = 0x9e3779b97f4a7c15n;

/** The sequences of one task in the engine. If one fails, or the request is interrupted, they all end. */
export class Run {
  readonly #service: Service;
  readonly #exchange: Exchange;
  readonly #task: Task;
  readonly #sink: DeltaSink;
  readonly #open = new Set<Sequence>();
  readonly #usage: Usage = { promptTokens: 0, cachedTokens: 0, completionTokens: 0 };
  #longestChoice = 0;

  constructor(service: Service, exchange: Exchange, task: Task, sink: DeltaSink) {
    this.#service = service;
    this.#exchange = exchange;
    this.#task = task;
    this.#sink = sink;
  }

  start(prompts: readonly Prompt[], constraint: Constraint | undefined): void {
    const { choices, seed, sampling, minTokens, logprobs, promptLogprobs, cacheSalt } = this.#task;
    const stopTokens = [...new Set([...this.#task.stopTokens, ...this.#task.endTokens])];
    this.#exchange.facts.sequences = prompts.length * choices;
    this.#exchange.onInterrupt = (reason) => this.#fail(reason);
    for (const [promptIndex, prompt] of prompts.entries()) {
      const firstSeed = seed ?? BigInt(randomInt(2 ** 48 - 1));
      for (let number = 0; number < choices; number++) {
        this.#submit(promptIndex * choices + number, prompt, {
          prompt: prompt.tokens,
          maxTokens: prompt.maxTokens,
          minTokens,
          stopTokens,
          sampling: { ...sampling, seed: BigInt.asUintN(64, firstSeed + BigInt(number) * SEED_STRIDE) },
          logprobs,
          promptLogprobs,
          cacheSalt,
          constraint,
        });
      }
    }
  }

  #submit(index: number, prompt: Prompt, request: GenerationRequest): void {
    const { engine, text, metrics, logger } = this.#service;
    const sequence: Sequence = {
      choice: new Choice(index, this.#task, prompt, text.vocabulary),
      meter: new SequenceMeter(metrics, this.#exchange.arrival, request),
      generation: engine.generate(request, (event) => {
        // The engine delivers every request's events from one loop, which a throw must not break.
        try {
          this.#receive(sequence, event);
        } catch (error) {
          this.#fail(toApiError(error, this.#exchange, logger));
        }
      }),
    };
    this.#open.add(sequence);
  }

  #receive(sequence: Sequence, event: GenerationEvent): void {
    if (event.finish?.reason === "error") {
      const { message, deadEnd } = event.finish;
      this.#fail(deadEnd ? new ApiError(400, message) : new ApiError(500, `Generation failed: ${message}`));
      return;
    }
    const delta = sequence.choice.read(event);
    if (event.prefill) this.#countPrompt(sequence, delta, event.prefill.queuedSeconds);
    sequence.meter.output(delta.tokens.length);
    this.#usage.completionTokens += delta.tokens.length;
    this.#sink.delta(delta);
    if (!delta.finish) return;

    if (!event.finish) sequence.generation.abort();
    sequence.meter.finish(delta.finish.reason);
    this.#longestChoice = Math.max(this.#longestChoice, delta.usage.completionTokens);
    this.#open.delete(sequence);
    if (this.#open.size > 0) return;

    this.#service.metrics.choiceCount.observe(this.#task.choices);
    this.#service.metrics.longestReply.observe(this.#longestChoice);
    this.#conclude(delta.finish.reason);
    this.#sink.end(this.#usage);
  }

  #countPrompt({ meter }: Sequence, { index, usage }: Delta, queuedSeconds: number): void {
    const { facts, arrival } = this.#exchange;
    meter.leftQueue(queuedSeconds);
    facts.queuedMs ??= roundMs(queuedSeconds * 1000);
    facts.firstTokenMs ??= roundMs(performance.now() - arrival);
    // A prompt counts once, however many choices it has.
    if (index % this.#task.choices !== 0) return;
    this.#usage.promptTokens += usage.promptTokens;
    this.#usage.cachedTokens += usage.cachedTokens;
    this.#service.metrics.promptTokens.inc(usage.promptTokens);
    this.#service.metrics.cachedTokens.inc(usage.cachedTokens);
  }

  #fail(error: ApiError): void {
    const reason = error === CLIENT_GONE ? "abort" : "error";
    for (const { generation, meter } of this.#open) {
      generation.abort();
      meter.finish(reason);
    }
    this.#open.clear();
    this.#exchange.facts.status = error.status;
    this.#conclude(reason);
    this.#sink.fail(error);
  }

  #conclude(finish: string): void {
    this.#exchange.onInterrupt = undefined;
    Object.assign(this.#exchange.facts, this.#usage, { finish });
  }
}
