import type { GenerationEvent } from "../../engine/api.js";
import { StopStrings } from "../../text/stop-strings.js";
import { StreamDecoder } from "../../text/stream-decoder.js";
import type { Vocabulary } from "../../text/vocabulary.js";
import type { Delta, Prompt, Task } from "./task.js";

/** Turns one sequence's engine events into deltas of text, and ends it at a stop string. */
export class Choice {
  readonly #index: number;
  readonly #task: Task;
  readonly #prompt: Prompt;
  readonly #decoder: StreamDecoder;
  readonly #stops: StopStrings;
  #cachedTokens = 0;
  #generated = 0;

  constructor(index: number, task: Task, prompt: Prompt, vocabulary: Vocabulary) {
    this.#index = index;
    this.#task = task;
    this.#prompt = prompt;
    this.#decoder = new StreamDecoder(vocabulary, task.skipSpecialTokens, prompt.tokens);
    this.#stops = new StopStrings(task.stopStrings, task.keepStop);
  }

  /** Takes any event but an error. Tokens that follow a stop string are dropped. */
  read({ tokens, logprobs, prefill, finish }: GenerationEvent): Delta {
    const { keepStop, minTokens } = this.#task;
    const stopToken = finish?.reason === "stop" ? tokens.at(-1) : undefined;
    let text = "";
    let used = 0;
    while (used < tokens.length && this.#stops.matched === undefined) {
      const token = tokens[used++];
      this.#generated++;
      if (stopToken !== undefined && used === tokens.length && !keepStop) break;
      text += this.#stops.push(this.#decoder.push(token), this.#generated > minTokens);
    }

    let ending: Delta["finish"];
    if (this.#stops.matched !== undefined) {
      ending = { reason: "stop", cause: this.#stops.matched };
    } else if (finish) {
      text += this.#stops.flush() + this.#decoder.flush();
      const cause = this.#task.stopTokens.find((token) => token === stopToken);
      ending = { reason: finish.reason === "stop" ? "stop" : "length", cause };
    }
    if (prefill) this.#cachedTokens = prefill.cachedTokens;
    return {
      index: this.#index,
      opening: prefill && { prompt: this.#prompt, logprobs: prefill.promptLogprobs },
      text,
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
}
