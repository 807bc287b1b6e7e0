/** The one request and the one stream of events that every protocol translates to. */

import type { MaskChannel } from "./mask-channel.js";

/** Already validated: every token id is inside the vocabulary, and every number is in range. */
export interface SamplingParameters {
  /** 0 is greedy. */
  temperature: number;
  topP: number;
  /** 0 means no limit. */
  topK: number;
  minP: number;
  repetitionPenalty: number;
  presencePenalty: number;
  frequencyPenalty: number;
  seed: bigint;
  logitBias: ReadonlyMap<number, number>;
  allowedTokens?: readonly number[];
}

/** Rules out tokens by what has been drawn. It stays on the HTTP thread; the rest of a request survives postMessage. */
export interface Constraint {
  /** These end the sequence, whatever its own stop tokens are. */
  readonly endTokens: readonly number[];
  /** Answers the channel until it closes. The masks alone decide when a stop token may be drawn. */
  follow(channel: MaskChannel, request: Pick<GenerationRequest, "minTokens" | "stopTokens">): void;
}

/** One sequence to generate. A request with `n` choices or several prompts makes several. */
export interface GenerationRequest {
  /** Not empty, and prompt.length + maxTokens is at most the context length. */
  prompt: Int32Array;
  /** With 0, the prompt is only scored. */
  maxTokens: number;
  /** Stop tokens cannot be drawn before this many tokens. */
  minTokens: number;
  /** End-of-sequence tokens included. The one that ends the sequence is reported as its last token. */
  stopTokens: readonly number[];
  sampling: SamplingParameters;
  /** How many alternatives to report beside each drawn token's logprob; absent for no logprobs. */
  logprobs?: number;
  /** The same for each prompt token after the first. */
  promptLogprobs?: number;
  /** Only sequences with equal salts share cached blocks. */
  cacheSalt?: string;
  constraint?: Constraint;
}

export interface TokenLogprobs {
  token: number;
  logprob: number;
  /** 1 for the likeliest token. */
  rank: number;
  /** Likeliest first. */
  top: { token: number; logprob: number }[];
}

/** A `deadEnd` is the request's own fault: its constraint and its other fields together left no token. */
export type Finish = { reason: "stop" | "length" } | { reason: "error"; message: string; deadEnd?: boolean };

export interface GenerationEvent {
  /** Drawn since the last event; empty only in an event that finishes. */
  tokens: number[];
  /** One for each of `tokens`, if asked for. */
  logprobs?: TokenLogprobs[];
  /** In the first event, unless that is an error. */
  prefill?: {
    cachedTokens: number;
    /** From submission until first scheduled. */
    queuedSeconds: number;
    /** One for each prompt token after the first, if asked for. */
    promptLogprobs?: TokenLogprobs[];
  };
  /** In the last event. */
  finish?: Finish;
}

export interface DraftCounts {
  /** Sequences that verified drafts. */
  drafts: number;
  draftTokens: number;
  /** Entry i counts the sequences whose draft i was accepted. */
  accepted: number[];
}

/** What one step did, and the scheduler's state after it. A report with no tokens only updates the state. */
export interface StepReport {
  tokens: number;
  deviceSeconds: number;
  /** How long the device stood idle before this step while there was work to do. */
  hostGapSeconds: number;
  /** Weights, cached keys and values, and recurrent states that rank 0 had to read. */
  bytesRead: number;
  preemptions: number;
  prefixQueryTokens: number;
  prefixHitTokens: number;
  running: number;
  waiting: number;
  usedBlocks: number;
  /** Slots of recurrent state that sequences hold. */
  usedStates: number;
  /** Absent if the step verified no drafts. */
  speculation?: DraftCounts;
}

export interface RankInfo {
  device: string;
  usedMemoryBytes: number;
  totalMemoryBytes: number;
}

export interface EngineInfo {
  vocabularySize: number;
  maxModelLength: number;
  maxSequences: number;
  blockSize: number;
  blockCount: number;
  /** 0 for a model with no recurrent state. */
  stateCount: number;
  /** For one sequence in one step; 0 without speculation. */
  mostDrafts: number;
  prefixCaching: boolean;
  ranks: RankInfo[];
}

export interface EngineFailure {
  rank: number;
  message: string;
}

export interface Generation {
  /** Frees the sequence's work; no event follows. Harmless once it has finished. */
  abort(): void;
}

/** The engine as the HTTP thread sees it. Listeners are never called from inside `generate`. */
export interface Engine {
  readonly info: EngineInfo;
  /** Set for good once a rank has died or hung. Every open and later generation then finishes with an error. */
  readonly failure: EngineFailure | undefined;
  generate(request: GenerationRequest, listener: (event: GenerationEvent) => void): Generation;
  onStep(listener: (report: StepReport) => void): void;
  onFailure(listener: (failure: EngineFailure) => void): void;
  close(): Promise<void>;
}
