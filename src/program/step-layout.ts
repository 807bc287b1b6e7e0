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
  /** 1 runs only the sample op, on the logits that the previous step left. That step had the same rows and outputs. */
  samplesOnly: 6,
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
} as const;
export const SEQUENCE_WORDS = 23;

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
} as const;
export const RESULT_WORDS = ResultField.top + 2 * MAX_TOP_LOGPROBS;
export const FAILED_TOKEN = -1;

/** The scheduler keeps two in flight, and the older may have been split in two. */
export const MAX_STEPS_IN_FLIGHT = 3;

/** What no step exceeds. Devices reserve their memory by it. */
export interface StepLimits {
  tokens: number;
  /** Also the number of history slots. */
  sequences: number;
  outputs: number;
  words: number;
}
