import { buildStep, type Sampling, type StepSequence } from "../../program/build-step.js";
import type { SampleOp } from "../../program/ops.js";
import { maskWords } from "../../program/step-layout.js";
import { type HostTensor, hash, hostTensor, randomTensor } from "./random.js";
import type { Testbed } from "./testbed.js";

export interface SampleRequest extends Sampling {
  /** Scores the history's next token, and draws none. */
  scores?: boolean;
  /** By default -1: no logprobs. */
  topCount?: number;
  /** Gives the sequence a mask, with these tokens' bits set. */
  permits?: (token: number) => boolean;
  /** Changes the output's random logits. */
  edit?: (logits: Float32Array) => void;
}

export interface SampleCase {
  vocabulary: number;
  outputs: number;
  deadRows?: number;
  /** The outputs take these in turn, each with a seed and a position of its own. */
  requests: readonly SampleRequest[];
}

export interface SampleData {
  logits: HostTensor;
  /** A row for each slot. */
  history: HostTensor;
  sequences: (SampleRequest & Required<Pick<StepSequence, "slot" | "position" | "seed" | "promptLength">>)[];
}

const HISTORY_LENGTH = 96;
/** Histories repeat this many tokens, which are also the likeliest, so that penalties change the draw. */
const FAVOURITES = 24;
const LOGIT_DEVIATION = 3;

function maskOf(vocabulary: number, permits: (token: number) => boolean): number[] {
  const mask = new Array<number>(maskWords(vocabulary)).fill(0);
  for (let token = 0; token < 32 * mask.length; token++) if (permits(token)) mask[token >> 5] |= 1 << token;
  return mask;
}

export function sampleData({ vocabulary, outputs, requests }: SampleCase): SampleData {
  const logits = randomTensor("f32", outputs, vocabulary, 1, { mean: 0, deviation: LOGIT_DEVIATION });
  const history = new Float32Array(outputs * HISTORY_LENGTH);
  const sequences = Array.from({ length: outputs }, (_, index) => {
    const request = requests[index % requests.length];
    const slot = outputs - 1 - index;
    const row = new Float32Array(logits.bytes.buffer, index * vocabulary * 4, vocabulary);
    const favourite = (rank: number): number => hash(index, rank) % vocabulary;
    for (let rank = 0; rank < FAVOURITES; rank++) {
      row[favourite(rank)] = 3 * LOGIT_DEVIATION + (3 * hash(rank, index + outputs)) / 2 ** 32;
    }
    for (let position = 0; position < HISTORY_LENGTH; position++) {
      history[slot * HISTORY_LENGTH + position] = favourite(hash(position, index + 1) % FAVOURITES);
    }
    request.edit?.(row);
    const position = 8 + (hash(index, 1) % (HISTORY_LENGTH - 9));
    const seed = (BigInt(hash(index, 2)) << 32n) | BigInt(hash(index, 3));
    const mask = request.permits && maskOf(vocabulary, request.permits);
    return { slot, position, seed, mask, promptLength: 1 + (hash(index, 4) % position), ...request };
  });
  return { logits, history: hostTensor("i32", outputs, history), sequences };
}

/** The logits have poisoned columns past the vocabulary. */
export function placeSample(
  bed: Testbed,
  { vocabulary, outputs, deadRows = 0 }: SampleCase,
  data: SampleData,
): SampleOp {
  const logits = bed.write(bed.reserve("f32", outputs + deadRows, vocabulary + 13), data.logits);
  return { op: "sample", logits, vocabulary, history: bed.dense(data.history) };
}

export function sampleStep({ sequences }: SampleData): Int32Array {
  return buildStep(
    sequences.map((sequence) => ({
      ...sequence,
      outputs: [{ row: 0, draws: !sequence.scores, topCount: sequence.topCount ?? -1 }],
    })),
  );
}
