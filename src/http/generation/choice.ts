import type { GenerationEvent } from "../../engine/api.js";
import { ReplyParser } from "../../text/reply/parser.js";
import { StopStrings } from "../../text/stop-strings.js";
import { StreamDecoder } from "../../text/stream-decoder.js";
import type { Vocabulary } from "../../text/vocabulary.js";
import type { Delta, Finish, Prompt, Task } from "./task.js";

/** Turns one sequence's engine events into deltas, and ends it at a stop string. The parser sees only text that is sent. */
export class Choice {
  readonly #index: number;
  readonly #task: Task;
  readonly #prompt: Prompt;
  readonly #decoder: StreamDecoder;
  readonly #stops: StopStrings;
  readonly #parser: ReplyParser;
  #reasoningTokens = 0;
  #cachedTokens = 0;
  #generated = 0;

  constructor(index: number, task: Task, prompt: Prompt, vocabulary: Vocabulary) {
    this.#index = index;
    this.#task = task;
    this.#prompt = prompt;
    this.#parser = new ReplyParser({ reasoning: prompt.reasoning, calls: task.calls });
    this.#decoder = new StreamDecoder(vocabulary, task.skipSpecialTokens, prompt.tokens, this.#parser.markers);
    this.#stops = new StopStrings(task.stopStrings, task.keepStop);
  }

  /** Takes any event but an error. Tokens that follow a stop string are dropped. */
  read({ tokens, logprobs, prefill, finish }: GenerationEvent): Delta {
    const { keepStop, minTokens } = this.#task;
    const stopToken = finish?.reason === "stop" ? tokens.at(-1) : undefined;
    let used = 0;
    while (used < tokens.length && this.#stops.matched === undefined) {
      const token = tokens[used++];
      this.#generated++;
      if (stopToken !== undefined && used === tokens.length && !keepStop) break;
      if (this.#parser.isReasoning) this.#reasoningTokens++;
      this.#parser.push(this.#stops.push(this.#decoder.push(token), this.#generated > minTokens));
    }

    let ending: Finish | undefined;
    if (this.#stops.matched !== undefined) {
      ending = this.#finish("stop", this.#stops.matched);
    } else if (finish) {
      this.#parser.push(this.#stops.flush() + this.#decoder.flush());
      const cause = this.#task.stopTokens.find((token) => token === stopToken);
      ending = this.#finish(finish.reason === "stop" ? "stop" : "length", cause);
    }
    if (prefill) this.#cachedTokens = prefill.cachedTokens;
    return {
      index: this.#index,
      opening: prefill && { prompt: this.#prompt, logprobs: prefill.promptLogprobs },
      parts: this.#parser.take(),
      tokens: tokens.slice(0, used),
      logprobs: this.#task.logprobs === undefined ? undefined : (logprobs ?? []).slice(0, used),
      usage: {
        promptTokens: this.#prompt.tokens.length,
        cachedTokens: this.#cachedTokens,
        completionTokens: this.#generated,
      },
      finish: ending,
    };
  }

  #finish(reason: Finish["reason"], cause: Finish["cause"]): Finish {
    const cutOff = reason === "length" || typeof cause === "string";
    this.#parser.end(cutOff);
    const awaitsResults = this.#parser.callCount > 0 && !cutOff;
    return { reason, cause, awaitsResults, reasoningTokens: this.#reasoningTokens };
  }
}
