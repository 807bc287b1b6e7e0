import { HEADER_WORDS, Header, NO_STATE, SEQUENCE_WORDS, SequenceField } from "./step-layout.js";

const NEUTRAL_SAMPLING = {
  temperature: 0,
  topP: 1,
  minP: 0,
  repetitionPenalty: 1,
  presencePenalty: 0,
  frequencyPenalty: 0,
};

export interface Sampling extends Partial<typeof NEUTRAL_SAMPLING> {
  topK?: number;
  seed?: bigint;
  promptLength?: number;
  biases?: readonly (readonly [token: number, bias: number])[];
  allowed?: readonly number[];
  mask?: readonly number[];
}

export interface StepOutput {
  /** Within the sequence's own rows. */
  row: number;
  draws: boolean;
  topCount: number;
}

/** By default, one row at position 0, in the slot of its index. */
export interface StepSequence extends Sampling {
  slot?: number;
  rows?: number;
  position?: number;
  blocks?: readonly number[];
  newTokens?: readonly number[];
  newTokenPosition?: number;
  state?: number;
  savedStates?: readonly number[];
  draftCount?: number;
  pendingDrafts?: number;
  earlierStates?: readonly number[];
  outputs?: readonly StepOutput[];
}

function floatBits(value: number): number {
  return new Int32Array(Float32Array.of(value).buffer)[0];
}

/** Any step that the layout can express, then its late words. The engine's encoder makes only those it schedules. */
export function buildStep(sequences: readonly StepSequence[]): Int32Array {
  const words = new Array<number>(HEADER_WORDS + sequences.length * SEQUENCE_WORDS).fill(0);
  const append = (list: readonly number[]): number => {
    for (const word of list) words.push(word);
    return words.length - list.length;
  };
  const owners: number[] = [];
  const outputs: number[][] = [];
  for (const [index, sequence] of sequences.entries()) {
    const { rows = 1, position = 0, newTokens = [], biases = [], allowed = [], seed = 0n } = sequence;
    const fields: Partial<Record<keyof typeof SequenceField, number>> = {
      slot: sequence.slot ?? index,
      firstRow: owners.length,
      rowCount: rows,
      position,
      blocks: append(sequence.blocks ?? []),
      newTokens: append(newTokens),
      newTokenPosition: sequence.newTokenPosition ?? position,
      newTokenCount: newTokens.length,
      promptLength: sequence.promptLength,
      topK: sequence.topK,
      seedLow: Number(BigInt.asIntN(32, seed)),
      seedHigh: Number(BigInt.asIntN(32, seed >> 32n)),
      biases: append(biases.flatMap(([token, bias]) => [token, floatBits(bias)])),
      biasCount: biases.length,
      allowed: append(allowed),
      allowedCount: allowed.length,
      state: sequence.state ?? NO_STATE,
      savedStates: append(sequence.savedStates ?? []),
      savedStateCount: sequence.savedStates?.length,
      draftCount: sequence.draftCount,
      pendingDrafts: sequence.pendingDrafts,
      earlierStates: sequence.earlierStates && append(sequence.earlierStates),
    };
    for (const name of Object.keys(NEUTRAL_SAMPLING) as (keyof typeof NEUTRAL_SAMPLING)[]) {
      fields[name] = floatBits(sequence[name] ?? NEUTRAL_SAMPLING[name]);
    }
    for (const [name, offset] of Object.entries(SequenceField)) {
      words[HEADER_WORDS + index * SEQUENCE_WORDS + offset] = fields[name as keyof typeof fields] ?? 0;
    }
    for (const { row, draws, topCount } of sequence.outputs ?? []) {
      outputs.push([owners.length + row, Number(draws), topCount]);
    }
    for (let row = 0; row < rows; row++) owners.push(index);
  }
  words[Header.tokens] = owners.length;
  words[Header.sequences] = sequences.length;
  words[Header.outputs] = outputs.length;
  words[Header.rowSequences] = append(owners);
  words[Header.outputRecords] = append(outputs.flat());
  words[Header.words] = words.length;
  if (sequences.some(({ mask }) => mask)) {
    const lateStart = append([0]);
    for (const [index, { mask }] of sequences.entries()) {
      if (mask) words[HEADER_WORDS + index * SEQUENCE_WORDS + SequenceField.mask] = append(mask);
    }
    words[lateStart] = words[Header.lateWords] = words.length - lateStart;
  }
  return Int32Array.from(words);
}

/** One-row sequences, of which the first `outputs` draw a token. */
export function decodeStep(rows: number, outputs = 0): Int32Array {
  const draw = [{ row: 0, draws: true, topCount: -1 }];
  return buildStep(Array.from({ length: rows }, (_, index) => ({ outputs: index < outputs ? draw : [] })));
}
