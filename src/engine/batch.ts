import { GRAPH_SEQUENCE_ROWS } from "../program/buckets.js";
import {
  HEADER_WORDS,
  MAX_DRAFTS,
  maskWords,
  OUTPUT_WORDS,
  SEQUENCE_WORDS,
  type StepLimits,
} from "../program/step-layout.js";
import type { Odds } from "./draft-policy.js";
import type { MaskChannel } from "./mask-channel.js";
import type { ChunkStates } from "./recurrence.js";
import type { Sequence } from "./sequence.js";

/** One sequence's part in a step. */
export interface Chunk {
  sequence: Sequence;
  epoch: number;
  /** An upper bound until the chunk before it is complete. */
  position: number;
  rows: number;
  /** How many of the last rows have their logits taken. At least one: finite logits are what lets blocks be cached. */
  outputs: number;
  /** Whether the last row draws a token. So does each row before a draft. */
  draws: boolean;
  /** How many of the last rows are drafts. */
  drafts: number;
  /** The drafts of the chunk before it, if that was in flight. */
  pendingDrafts: number;
  /** What chose the drafts' length. */
  odds: Odds | undefined;
  states: ChunkStates | undefined;
  blockCount: number;
  /** How many tokens the step writes into the history, and where. */
  newTokenPosition: number;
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
/** A draft's row, output, saved state and, at worst, block. */
const DRAFT_WORDS = OUTPUT_WORDS + 3;
/** The saved states of a chunk with no drafts. */
const STATE_WORDS = 2;

/** Fewer common tokens than this are not worth reading together. */
const SHARED_PREFIX_TOKENS = 256;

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
  const tokenLists = 3 * vocabularySize + 1 + maskWords(vocabularySize);
  const longest = maxModelLength + Math.ceil(maxModelLength / shape.blockSize) + tokenLists + STATE_WORDS + MAX_DRAFTS;
  return { tokens, sequences, outputs, words: records + longest + Math.min(sequences * longest, MOST_SHARED_WORDS) };
}

/** The chunks of one step, within its budgets of token rows, logits rows and words. */
export class Batch {
  readonly chunks: Chunk[] = [];
  /** The chunks that draw under a mask. */
  readonly masked: Chunk[] = [];
  tokens = 0;
  outputs = 0;
  drafts = 0;
  words = HEADER_WORDS;
  /** KV blocks that attention reads. */
  blocksRead = 0;

  constructor(
    private readonly limits: StepLimits,
    private readonly blockSize: number,
    /** Whether steps must carry the drawn tokens too: a pipeline's first stage draws none. */
    private readonly carriesDraws: boolean,
  ) {}

  /** The sequence's next chunk after skipping `cachedRows`, in a `share` of the rows left. Undefined if there is no room. */
  propose(sequence: Sequence, cachedRows = 0, share = 1): Chunk | undefined {
    const { limits } = this;
    const position = sequence.computed + cachedRows;
    const firstScored = sequence.scoring ? Math.max(position, sequence.scored) : Number.MAX_SAFE_INTEGER;
    const outputsLeft = limits.outputs - this.outputs;
    const wanted = sequence.wantedRows - cachedRows;
    const rows = Math.min(
      wanted,
      wanted > 1 && sequence.recurrence ? sequence.recurrence.endFrom(position) - position : wanted,
      Math.ceil(share * (limits.tokens - this.tokens)),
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
      drafts: 0,
      pendingDrafts: sequence.newest?.drafts ?? 0,
      odds: undefined,
      states: undefined,
      blockCount: Math.ceil(end / this.blockSize),
      newTokenPosition: sequence.sent,
      newTokens: sequence.sent === 0 || this.carriesDraws ? sequence.known - sequence.sent : 0,
      biases: sequence.biases,
      masks: draws ? sequence.masks : undefined,
      postponed: false,
    };
    return this.words + wordsOf(chunk) <= limits.words ? chunk : undefined;
  }

  /** How many drafts the step has room for after a chunk, if `others` later sequences are to get a row each. */
  draftRoom(chunk: Chunk, others: number): number {
    const { limits } = this;
    const rows = Math.min(limits.tokens - this.tokens, limits.outputs - this.outputs) - chunk.rows - others;
    return Math.min(rows, Math.floor((limits.words - this.words - wordsOf(chunk)) / DRAFT_WORDS));
  }

  /** Lengthens a one-row chunk that has not been added yet. */
  appendDrafts(chunk: Chunk, drafts: number): void {
    chunk.drafts = drafts;
    chunk.rows = chunk.outputs = 1 + drafts;
    chunk.blockCount = Math.ceil((chunk.position + chunk.rows) / this.blockSize);
  }

  add(chunk: Chunk): void {
    const { sequence } = chunk;
    chunk.states = sequence.recurrence?.assign(chunk);
    this.chunks.push(chunk);
    if (chunk.masks) this.masked.push(chunk);
    this.tokens += chunk.rows;
    this.outputs += chunk.outputs;
    this.drafts += chunk.drafts;
    this.words += wordsOf(chunk);
    this.blocksRead += chunk.blockCount;
    sequence.newest = chunk;
    sequence.sent += chunk.newTokens;
    sequence.computed = chunk.position + chunk.rows;
    if (chunk.draws) sequence.inFlight += 1 + chunk.drafts;
  }

  /** Attention reads a prefix once for neighbouring streams that share it. A cached block stands for all before it. */
  groupByPrefix(): void {
    const depth = Math.floor(SHARED_PREFIX_TOKENS / this.blockSize);
    const groupOf = ({ sequence, rows }: Chunk): number =>
      rows <= GRAPH_SEQUENCE_ROWS && depth < sequence.cachedBlocks ? sequence.blocks[depth] : Number.MAX_SAFE_INTEGER;
    this.chunks.sort((a, b) => groupOf(a) - groupOf(b));
  }
}

function wordsOf(chunk: Chunk): number {
  const { sequence, rows, outputs, blockCount, newTokens, biases, masks } = chunk;
  const states = STATE_WORDS + chunk.drafts + chunk.pendingDrafts;
  const lists = states + blockCount + newTokens + biases.length + sequence.sampling.allowed.length;
  return SEQUENCE_WORDS + rows + outputs * OUTPUT_WORDS + lists + (masks ? 1 + masks.memory.mask.length : 0);
}
