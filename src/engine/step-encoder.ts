import {
  HEADER_WORDS,
  Header,
  OUTPUT_WORDS,
  OutputField,
  SEQUENCE_WORDS,
  SequenceField,
} from "../program/step-layout.js";
import type { Batch, Chunk } from "./batch.js";
import type { ChunkStates } from "./recurrence.js";

const ALL_TOKENS = -1;

function topCountAt({ sequence, position, rows, draws, drafts }: Chunk, row: number): number {
  if (draws && row >= rows - 1 - drafts) return sequence.request.logprobs ?? -1;
  return position + row >= sequence.scored ? (sequence.request.promptLogprobs ?? -1) : -1;
}

/** Writes the lists at `list`, and returns their end. */
function encodeStates({ starts, saved, scratch }: ChunkStates, step: Int32Array, record: number, list: number): number {
  const earlier = starts.length - 1;
  step[record + SequenceField.state] = starts[earlier];
  step[record + SequenceField.scratchState] = scratch;
  step[record + SequenceField.earlierStates] = list;
  for (let index = 0; index < earlier; index++) step[list + index] = starts[index];
  step[record + SequenceField.savedStates] = list + earlier;
  step[record + SequenceField.savedStateCount] = saved.length;
  step.set(saved, list + earlier);
  return list + earlier + saved.length;
}

/** Points each masked sequence into the late words, and returns how many those are. */
function placeMasks({ chunks }: Batch, step: Int32Array): number {
  let lateWords = 1;
  for (const [index, { masks }] of chunks.entries()) {
    if (!masks) continue;
    step[HEADER_WORDS + index * SEQUENCE_WORDS + SequenceField.mask] = step[Header.words] + lateWords;
    lateWords += masks.memory.mask.length;
  }
  return lateWords;
}

/** Lays a batch out as step-layout.ts describes, at the start of `step`, and returns that part. */
export function encodeStep(batch: Batch, step: Int32Array): Int32Array {
  const { chunks } = batch;
  const rowSequences = HEADER_WORDS + chunks.length * SEQUENCE_WORDS;
  let output = rowSequences + batch.tokens;
  let list = output + batch.outputs * OUTPUT_WORDS;
  step[Header.tokens] = batch.tokens;
  step[Header.sequences] = chunks.length;
  step[Header.outputs] = batch.outputs;
  step[Header.rowSequences] = rowSequences;
  step[Header.outputRecords] = output;

  let firstRow = 0;
  for (let index = 0; index < chunks.length; index++) {
    const chunk = chunks[index];
    const { sequence, rows, blockCount, newTokenPosition, newTokens, biases } = chunk;
    const { blocks, sampling } = sequence;
    const record = HEADER_WORDS + index * SEQUENCE_WORDS;
    step.set(sampling.record, record);
    step[record + SequenceField.slot] = sequence.slot;
    step[record + SequenceField.firstRow] = firstRow;
    step[record + SequenceField.rowCount] = rows;
    step[record + SequenceField.position] = chunk.position;
    step[record + SequenceField.draftCount] = chunk.drafts;
    step[record + SequenceField.pendingDrafts] = chunk.pendingDrafts;
    if (chunk.states) list = encodeStates(chunk.states, step, record, list);

    step[record + SequenceField.blocks] = list;
    for (let block = 0; block < blockCount; block++) step[list++] = blocks[block];

    step[record + SequenceField.newTokens] = list;
    step[record + SequenceField.newTokenPosition] = newTokenPosition;
    step[record + SequenceField.newTokenCount] = newTokens;
    if (newTokens > 0) step.set(sequence.tokens.subarray(newTokenPosition, newTokenPosition + newTokens), list);
    list += newTokens;

    step[record + SequenceField.biases] = list;
    step[record + SequenceField.biasCount] = biases.length / 2;
    if (biases.length > 0) step.set(biases, list);
    list += biases.length;

    step[record + SequenceField.allowed] = list;
    step[record + SequenceField.allowedCount] = sampling.allowed.length;
    if (sampling.allowed.length > 0) step.set(sampling.allowed, list);
    list += sampling.allowed.length;

    for (let row = 0; row < rows; row++) step[rowSequences + firstRow + row] = index;
    for (let row = rows - chunk.outputs; row < rows; row++, output += OUTPUT_WORDS) {
      step[output + OutputField.row] = firstRow + row;
      step[output + OutputField.draws] = chunk.draws && row >= rows - 1 - chunk.drafts ? 1 : 0;
      step[output + OutputField.topCount] = topCountAt(chunk, row);
    }
    firstRow += rows;
  }
  step[Header.words] = list;
  step[Header.lateWords] = batch.masked.length > 0 ? placeMasks(batch, step) : 0;
  return step.subarray(0, list);
}

/** The late words of the step that `step` holds. A draw whose mask came too late is not held back, but discarded. */
export function encodeMasks({ chunks }: Batch, step: Int32Array): Int32Array {
  const late = step.subarray(step[Header.words], step[Header.words] + step[Header.lateWords]);
  late[0] = late.length;
  for (const [index, { sequence, masks }] of chunks.entries()) {
    const offset = step[HEADER_WORDS + index * SEQUENCE_WORDS + SequenceField.mask];
    if (offset === 0 || !sequence.masks) continue;
    const { mask } = sequence.masks.memory;
    if (masks) step.set(mask, offset);
    else step.fill(ALL_TOKENS, offset, offset + mask.length);
  }
  return late;
}
