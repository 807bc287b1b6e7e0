import { HEADER_WORDS, maskWords, OUTPUT_WORDS, SEQUENCE_WORDS, type StepLimits } from "../program/step-layout.js";
import type { MaskChannel } from "./mask-channel.js";
import type { Sequence } from "./sequence.js";

/** One sequence's part in a step. */
export interface Chunk {
  sequence: Sequence;
  epoch: number;
  position: number;
  rows: number;
  /** How many of the last rows have their logits taken. At least one: finite logits are what lets blocks be cached. */
  outputs: number;
  /** Whether the last row draws a token. */
  draws: boolean;
  blockCount: number;
  /** How many tokens, from position 0, the step writes into the history. */
  newTokens: number;
  biases: Int32Array;
  /** Where the draw's mask comes from. */
  masks: MaskChannel | undefined;
  /** The draw was called off, and the last row will be computed again. */
  postponed: boolean;
}

/** Logits rows for prompt logprobs, where the sequence limit alone would allow fewer. */
const LEAST_OUTPUTS = 256;
/** Block lists and new tokens may take this much of a step beyond what one sequence can need. */
const MOST_SHARED_WORDS = 2 ** 20;

export interface StepShape {
  tokens: number;
  sequences: number;
  maxModelLength: number;
  blockSize: number;
  vocabularySize: number;
}

/** Limits under which any one sequence fits a step, whatever it asks for. */
export function stepLimits(shape: StepShape): StepLimits {
  const { tokens, maxModelLength, vocabularySize } = shape;
  const sequences = Math.min(shape.sequences, tokens);
  const outputs = Math.max(sequences, LEAST_OUTPUTS);
  const records = HEADER_WORDS + sequences * SEQUENCE_WORDS + tokens + outputs * OUTPUT_WORDS;
  const tokenLists = 3 * vocabularySize + maskWords(vocabularySize);
  const longest = maxModelLength + Math.ceil(maxModelLength / shape.blockSize) + tokenLists;
  return { tokens, sequences, outputs, words: records + longest + Math.min(sequences * longest, MOST_SHARED_WORDS) };
}

/** The chunks of one step, within its budgets of token rows, logits rows and words. */
export class Batch {
  readonly chunks: Chunk[] = [];
  /** The chunks that draw under a mask. */
  readonly masked: Chunk[] = [];
  tokens = 0;
  outputs = 0;
  words = HEADER_WORDS;
  /** KV blocks that attention reads. */
  blocksRead = 0;

  constructor(
    private readonly limits: StepLimits,
    private readonly blockSize: number,
  ) {}

  /** The sequence's next chunk after skipping `cachedRows`, or undefined if the step has no room for it. */
  propose(sequence: Sequence, cachedRows = 0): Chunk | undefined {
    const { limits } = this;
    const position = sequence.computed + cachedRows;
    const firstScored = sequence.scoring ? Math.max(position, sequence.scored) : Number.MAX_SAFE_INTEGER;
    const outputsLeft = limits.outputs - this.outputs;
    const rows = Math.min(
      sequence.wantedRows - cachedRows,
      limits.tokens - this.tokens,
      firstScored - position + outputsLeft,
    );
    if (rows === 0 || outputsLeft === 0) return undefined;
    const end = position + rows;
    const draws = end === sequence.known + sequence.inFlight;
    const chunk: Chunk = {
      sequence,
      epoch: sequence.epoch,
      position,
      rows,
      outputs: end > firstScored ? end - firstScored : 1,
      draws,
      blockCount: Math.ceil(end / this.blockSize),
      newTokens: sequence.slot < 0 ? sequence.known : 0,
      biases: sequence.biases,
      masks: draws ? sequence.masks : undefined,
      postponed: false,
    };
    return this.words + wordsOf(chunk) <= limits.words ? chunk : undefined;
  }

  add(chunk: Chunk): void {
    this.chunks.push(chunk);
    if (chunk.masks) this.masked.push(chunk);
    this.tokens += chunk.rows;
    this.outputs += chunk.outputs;
    this.words += wordsOf(chunk);
    this.blocksRead += chunk.blockCount;
    chunk.sequence.computed = chunk.position + chunk.rows;
    if (chunk.draws) chunk.sequence.inFlight++;
  }
}

function wordsOf({ sequence, rows, outputs, blockCount, newTokens, biases, masks }: Chunk): number {
  const lists = blockCount + newTokens + biases.length + sequence.sampling.allowed.length;
  return SEQUENCE_WORDS + rows + outputs * OUTPUT_WORDS + lists + (masks?.memory.mask.length ?? 0);
}
