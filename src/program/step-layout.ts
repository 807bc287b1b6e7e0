/**
 * A step is one Int32Array: a header, a record for each sequence, then the lists that they point to.
 * Offsets count words from the start of the step. native/core/step.h mirrors this file.
 */

export const Header = {
  /** Length of the whole step. */
  words: 0,
  tokens: 1,
  sequences: 2,
  outputs: 3,
  /** Offset of one word for each token row: the index of its sequence. */
  rowSequences: 4,
  /** Offset of the output records. */
  outputRecords: 5,
  /** How many more words follow the step through `resume`, or 0. The first repeats this count, and the rest are masks. */
  lateWords: 6,
} as const;
export const HEADER_WORDS = 8;

export const SequenceField = {
  /** Row of the token history. */
  slot: 0,
  /** The sequence computes `rowCount` (at least 1) consecutive token rows, the first of them at `position`. */
  firstRow: 1,
  rowCount: 2,
  position: 3,
  /** Offset of the KV block ids, enough to cover position + rowCount. */
  blocks: 4,
  /** Offset of `newTokenCount` ids that the history lacks, which belong at `newTokenPosition` and after. */
  newTokens: 5,
  newTokenPosition: 6,
  newTokenCount: 7,
  promptLength: 8,
  /** The six fields from here on are f32. */
  temperature: 9,
  topP: 10,
  minP: 11,
  repetitionPenalty: 12,
  presencePenalty: 13,
  frequencyPenalty: 14,
  /** 0 means no limit. */
  topK: 15,
  seedLow: 16,
  seedHigh: 17,
  /** Offset of `biasCount` pairs (token, f32 bias), each token once. A bias of -Infinity bans the token. */
  biases: 18,
  biasCount: 19,
  /** Offset of `allowedCount` distinct tokens; a count of 0 allows all. */
  allowed: 20,
  allowedCount: 21,
  /** Offset of `maskWords(vocabulary)` words, or 0 for none. Token t may be drawn if word t / 32 has bit t % 32 set. */
  mask: 22,
  /** The slot of recurrent state that the first row starts from, or NO_STATE for zeros. Sequences may share it. */
  state: 23,
  /**
   * Offset of `savedStateCount` distinct slots, which receive the state after each of the sequence's last rows, in
   * order: at most MAX_DRAFTS + 1, and at least one if the model has such state. `state` may be among them. No other
   * sequence of the step uses them.
   */
  savedStates: 24,
  savedStateCount: 25,
  /** The last rows, up to MAX_DRAFTS and never the first, whose tokens in the history are a drafter's guesses. */
  draftCount: 26,
  /**
   * The `draftCount` of the slot's last step, if the host has not seen its verdicts. `position` and `state` then
   * suppose that all were accepted. If only the first n were, the device corrects its copy of the step before any op
   * runs: it takes the rest off the position, and starts from `earlierStates[n]`.
   */
  pendingDrafts: 27,
  /** Offset of `pendingDrafts` slots, or 0 for a model with no recurrent state. */
  earlierStates: 28,
  /** A slot that a drafter with recurrent state may write while it drafts. */
  scratchState: 29,
} as const;
export const SEQUENCE_WORDS = 30;

export const NO_STATE = -1;
export const MAX_DRAFTS = 7;

export function maskWords(vocabularySize: number): number {
  return Math.ceil(vocabularySize / 32);
}

/** An output is a token row whose logits are wanted. */
export const OutputField = {
  row: 0,
  /** 1 draws the next token; 0 scores the next token, which the history already holds. */
  draws: 1,
  /** How many of the likeliest tokens to report; -1 also leaves out the token's logprob and rank. */
  topCount: 2,
} as const;
export const OUTPUT_WORDS = 3;

export const MAX_TOP_LOGPROBS = 20;

export const ResultField = {
  /** FAILED_TOKEN when a logit is NaN or +Infinity, or no token can be drawn. The history then gets token 0. */
  token: 0,
  /** f32. */
  logprob: 1,
  /** 1 + the number of strictly likelier tokens. */
  rank: 2,
  /** `topCount` pairs (token, f32 logprob), likeliest first. */
  top: 3,
  /** For a row that a draft follows: 1 if the token drawn is that draft. */
  accepted: 3 + 2 * MAX_TOP_LOGPROBS,
  /** The length of the match that a `lookUpDrafts` op found. */
  match: 4 + 2 * MAX_TOP_LOGPROBS,
} as const;
export const RESULT_WORDS = ResultField.match + 1;
export const FAILED_TOKEN = -1;

/** The scheduler keeps two in flight, and a rank that follows it may lag by one. */
export const MAX_STEPS_IN_FLIGHT = 3;

/** What no step exceeds. Devices reserve their memory by it. */
export interface StepLimits {
  tokens: number;
  /** Also the number of history slots. */
  sequences: number;
  outputs: number;
  words: number;
  /** Runs that have not been waited for, if not MAX_STEPS_IN_FLIGHT. Each of a drafter's passes is one. */
  inFlight?: number;
}
