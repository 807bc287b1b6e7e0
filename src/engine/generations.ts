import { maskWords, ResultField } from "../program/step-layout.js";
import type { Finish, Generation, GenerationEvent, GenerationRequest, TokenLogprobs } from "./api.js";
import { ENTRY_HEADER_WORDS, type Ending, Entry } from "./journal.js";
import { MaskChannel } from "./mask-channel.js";
import type { Command } from "./step-loop.js";

const FINISHES: Readonly<Record<Ending, Finish>> = {
  [Entry.stopped]: { reason: "stop" },
  [Entry.reachedLength]: { reason: "length" },
  [Entry.failed]: { reason: "error", message: "No token could be drawn: the model's logits were not finite." },
  [Entry.maskFailed]: { reason: "error", message: "The grammar could not say in time which tokens may come next." },
};

const DEAD_END: Finish = {
  reason: "error",
  message: "The reply cannot go on in its format. Check the format, allowed_token_ids and stop_token_ids.",
  deadEnd: true,
};

interface OpenGeneration {
  id: number;
  request: GenerationRequest;
  listener: (event: GenerationEvent) => void;
  masks: MaskChannel | undefined;
  /** Held until the first event. */
  prefill: GenerationEvent["prefill"];
  /** What has been read and not yet delivered. */
  event: GenerationEvent | undefined;
}

function readLogprobs(words: Int32Array, floats: Float32Array, at: number, end: number): TokenLogprobs {
  const top: TokenLogprobs["top"] = [];
  for (let pair = at + ResultField.top; pair < end; pair += 2) {
    top.push({ token: words[pair], logprob: floats[pair + 1] });
  }
  const token = words[at + ResultField.token];
  return { token, logprob: floats[at + ResultField.logprob], rank: words[at + ResultField.rank], top };
}

/** The HTTP thread's half of the scheduler: it sends commands, and turns the journal back into events. */
export class Generations {
  private readonly open = new Map<number, OpenGeneration>();
  private readonly due: OpenGeneration[] = [];
  private lastId = 0;

  /** A mask that arrives rings word 0 of `doorbell`. */
  constructor(
    private readonly send: (command: Command) => void,
    private readonly vocabularySize: number,
    private readonly doorbell: Int32Array,
  ) {}

  start({ constraint, ...request }: GenerationRequest, listener: (event: GenerationEvent) => void): Generation {
    this.lastId = (this.lastId + 1) | 0;
    const id = this.lastId;
    let masks: MaskChannel | undefined;
    if (constraint) {
      masks = MaskChannel.create(request.maxTokens, maskWords(this.vocabularySize), this.doorbell);
      request.stopTokens = [...request.stopTokens, ...constraint.endTokens];
      constraint.follow(masks, { minTokens: request.minTokens, stopTokens: request.stopTokens });
      request.minTokens = 0;
    }
    this.send({ kind: "add", id, request, masks: masks?.memory, submittedAt: process.uptime() });
    this.open.set(id, { id, request, listener, masks, prefill: undefined, event: undefined });
    return {
      abort: (): void => {
        masks?.close();
        if (this.open.delete(id)) this.send({ kind: "abort", id });
      },
    };
  }

  /** Entries add up until `deliver`, so a thread that has fallen behind writes several tokens at once. */
  read(words: Int32Array): void {
    const floats = new Float32Array(words.buffer, words.byteOffset, words.length);
    for (let entry = 0, end = 0; entry < words.length; entry = end) {
      const kind = words[entry + 1];
      const at = entry + ENTRY_HEADER_WORDS;
      end = at + words[entry + 2];
      const generation = this.open.get(words[entry]);
      if (!generation) continue;
      if (kind === Entry.drawn) {
        const event = this.eventOf(generation);
        event.tokens.push(words[at + ResultField.token]);
        event.logprobs?.push(readLogprobs(words, floats, at, end));
      } else if (kind === Entry.scored) {
        generation.prefill?.promptLogprobs?.push(readLogprobs(words, floats, at, end));
      } else if (kind === Entry.admitted) {
        generation.prefill = { cachedTokens: words[at], queuedSeconds: floats[at + 1] };
        if (generation.request.promptLogprobs !== undefined) generation.prefill.promptLogprobs = [];
      } else if (kind === Entry.failed && generation.masks?.rulesOut(generation.request.sampling.allowedTokens)) {
        this.finish(generation, DEAD_END);
      } else {
        this.finish(generation, FINISHES[kind as Ending]);
      }
    }
  }

  /** Ends every open generation with an error, at the next `deliver`. */
  failAll(message: string): void {
    for (const generation of this.open.values()) {
      if (!generation.event?.finish) this.finish(generation, { reason: "error", message });
    }
  }

  /** Calls the listeners of up to `most` generations, in the order of their news. Returns whether more are due. */
  deliver(most = Infinity): boolean {
    for (const generation of this.due.splice(0, most)) {
      const { id, event } = generation;
      // An earlier listener may have aborted this generation.
      if (!event || !this.open.has(id)) continue;
      generation.event = undefined;
      if (event.finish) this.open.delete(id);
      generation.listener(event);
    }
    return this.due.length > 0;
  }

  private finish(generation: OpenGeneration, finish: Finish): void {
    generation.masks?.close();
    if (finish.reason === "error") generation.prefill = undefined;
    this.eventOf(generation).finish = finish;
  }

  private eventOf(generation: OpenGeneration): GenerationEvent {
    if (generation.event) return generation.event;
    const logprobs = generation.request.logprobs === undefined ? undefined : [];
    generation.event = { tokens: [], logprobs, prefill: generation.prefill, finish: undefined };
    generation.prefill = undefined;
    this.due.push(generation);
    return generation.event;
  }
}
