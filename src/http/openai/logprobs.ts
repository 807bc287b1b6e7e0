import type { TokenLogprobs } from "../../engine/api.js";
import type { Vocabulary } from "../../text/vocabulary.js";
import { LazyList } from "../json-writer.js";

type Candidate = TokenLogprobs["top"][number];

/** JSON has no -Infinity. */
function finite(logprob: number): number {
  return Math.max(logprob, -9999);
}

/** Spells logprobs in the three shapes that clients read. */
export class LogprobWriter {
  readonly #vocabulary: Vocabulary;
  readonly #asIds: boolean;

  constructor(vocabulary: Vocabulary, asIds = false) {
    this.#vocabulary = vocabulary;
    this.#asIds = asIds;
  }

  chat(entries: readonly TokenLogprobs[]): object {
    const spell = ({ token, logprob }: Candidate): object => ({
      token: this.#name(token),
      logprob: finite(logprob),
      bytes: [...this.#vocabulary.piece(token).bytes],
    });
    return { content: new LazyList(entries, (entry) => ({ ...spell(entry), top_logprobs: entry.top.map(spell) })) };
  }

  /** Parallel arrays. A null entry is a prompt's first token, which nothing predicts. */
  completion(tokens: number[], entries: (TokenLogprobs | null)[], offsets: number[], topCount: number): object {
    return {
      tokens: tokens.map((token) => this.#name(token)),
      token_logprobs: entries.map((entry) => entry && finite(entry.logprob)),
      top_logprobs: new LazyList(entries, (entry) => entry && this.#byName([...entry.top.slice(0, topCount), entry])),
      text_offset: offsets,
    };
  }

  /** vLLM's `prompt_logprobs`: for each token, a map from id to logprob, rank and text. */
  prompt(entries: readonly TokenLogprobs[], topCount: number): object {
    return new LazyList([null, ...entries], (entry) => {
      if (!entry) return null;
      const byToken: Record<number, object> = {};
      const add = ({ token, logprob }: Candidate, rank: number): void => {
        byToken[token] = { logprob: finite(logprob), rank, decoded_token: this.#vocabulary.piece(token).text };
      };
      for (const [index, candidate] of entry.top.slice(0, topCount).entries()) add(candidate, index + 1);
      add(entry, entry.rank);
      return byToken;
    });
  }

  /** Of tokens that read alike, the likeliest stays: evaluation tools take the map's maximum as the greedy pick. */
  #byName(likeliestFirst: Candidate[]): Record<string, number> {
    const logprobs: Record<string, number> = Object.create(null);
    for (const { token, logprob } of likeliestFirst) logprobs[this.#name(token)] ??= finite(logprob);
    return logprobs;
  }

  #name(token: number): string {
    return this.#asIds ? `token_id:${token}` : this.#vocabulary.piece(token).text;
  }
}
