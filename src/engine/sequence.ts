import type { GenerationRequest } from "./api.js";
import type { Chunk } from "./batch.js";
import type { Odds } from "./draft-policy.js";
import type { MaskChannel } from "./mask-channel.js";
import type { Recurrence } from "./recurrence.js";
import { type EncodedSampling, encodeSampling } from "./sampling-words.js";

const INITIAL_REPLY_CAPACITY = 256;

/** A computed count that chases a known count. Prefill, decode and recomputation are all the same chase. */
export class Sequence {
  readonly promptLength: number;
  readonly sampling: EncodedSampling;
  readonly stopTokens: ReadonlySet<number>;
  /** The first `known` are the prompt and the reply so far. */
  tokens: Int32Array;
  known: number;
  /** Tokens that steps in flight will draw, if they accept every draft. Only the device's history will hold them. */
  inFlight = 0;
  /** Positions that are in the KV cache, or will be once the steps in flight have run and accepted every draft. */
  computed = 0;
  /** Its last chunk, while that is in flight. */
  newest: Chunk | undefined;
  /** Tokens that steps have carried to the device's history. */
  sent = 0;
  /** Prompt tokens whose logprobs have been reported. */
  scored = 0;
  /** Counts releases. A result from an earlier epoch is void. */
  epoch = 0;
  /** Row of the device's history, or -1 while waiting. */
  slot = -1;
  blocks: number[] = [];
  /** How many of the first blocks are in the prefix cache. */
  cachedBlocks = 0;
  /** While it runs on a model with recurrent state. */
  recurrence: Recurrence | undefined;
  /** The last draw whose mask came too late, by the count of tokens before it. */
  lateMask = -1;
  /** How many of its last tokens a lookup found earlier in it, at the last draw. */
  match = 0;
  /** Of its own drafts. */
  odds: Odds | undefined;

  constructor(
    readonly id: number,
    readonly request: GenerationRequest,
    /** In seconds of process uptime. */
    readonly submittedAt: number,
    readonly masks?: MaskChannel,
  ) {
    this.promptLength = this.known = request.prompt.length;
    this.sampling = encodeSampling(request);
    this.stopTokens = new Set(request.stopTokens);
    this.tokens = new Int32Array(this.known + Math.min(request.maxTokens, INITIAL_REPLY_CAPACITY));
    this.tokens.set(request.prompt);
  }

  /** Rows that could be scheduled now. The last token that the request allows is never fed back. */
  get wantedRows(): number {
    return Math.min(this.known + this.inFlight, this.promptLength + this.request.maxTokens - 1) - this.computed;
  }

  /** A drafter goes on from a draw. A grammar's mask would need the drafts, which only the device knows. */
  get canDraft(): boolean {
    return this.computed >= this.sent && !this.masks;
  }

  /** The most drafts that may follow its next row. The stop tokens' ban covers whole chunks, the next one too. */
  get draftRoom(): number {
    const { maxTokens, minTokens } = this.request;
    const drawn = this.drawn + this.inFlight;
    return (drawn < minTokens ? Math.min(minTokens - 1, maxTokens) : maxTokens) - drawn - 1;
  }

  /** Reply tokens that the host has seen. */
  get drawn(): number {
    return this.known - this.promptLength;
  }

  /** Whether the rows from `scored` to the prompt's end still owe their logprobs. */
  get scoring(): boolean {
    return this.request.promptLogprobs !== undefined && this.scored < this.promptLength - 1;
  }

  /** How many of the first positions a prefix hit may cover: a row whose logits are wanted must be computed. */
  get reusableLength(): number {
    return this.scoring ? this.scored : this.known - 1;
  }

  /** Pairs (token, bias) for the next draw. */
  get biases(): Int32Array {
    return this.drawn + this.inFlight < this.request.minTokens ? this.sampling.earlyBiases : this.sampling.biases;
  }

  append(token: number): void {
    if (this.known === this.tokens.length) {
      const tokens = new Int32Array(Math.min(2 * this.known, this.promptLength + this.request.maxTokens));
      tokens.set(this.tokens);
      this.tokens = tokens;
    }
    this.masks?.post(this.drawn, token);
    this.tokens[this.known++] = token;
    this.inFlight--;
  }

  /** Takes back the last rows of a chunk, and their draws. The device has moved any later chunk back as well. */
  rewind(chunk: Chunk, rows: number): void {
    this.computed -= rows;
    this.inFlight -= rows;
    if (this.newest && this.newest !== chunk) this.newest.position -= rows;
    else this.recurrence?.rewind(rows);
  }
}
