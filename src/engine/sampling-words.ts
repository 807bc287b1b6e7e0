import { SEQUENCE_WORDS, SequenceField } from "../program/step-layout.js";
import type { GenerationRequest } from "./api.js";

/** The words of a step that stay the same for a sequence's whole life, encoded once. */
export interface EncodedSampling {
  /** A sequence record with only the request's own fields filled in. */
  record: Int32Array;
  biases: Int32Array;
  /** The biases until `minTokens` are drawn: they also ban the stop tokens. */
  earlyBiases: Int32Array;
  allowed: Int32Array;
}

const NO_WORDS = new Int32Array(0);

function encodeBiases(biases: ReadonlyMap<number, number>): Int32Array {
  if (biases.size === 0) return NO_WORDS;
  const words = new Int32Array(2 * biases.size);
  const floats = new Float32Array(words.buffer);
  let at = 0;
  for (const [token, bias] of biases) {
    words[at++] = token;
    floats[at++] = bias;
  }
  return words;
}

export function encodeSampling({ prompt, sampling, minTokens, stopTokens }: GenerationRequest): EncodedSampling {
  const record = new Int32Array(SEQUENCE_WORDS);
  const floats = new Float32Array(record.buffer);
  record[SequenceField.promptLength] = prompt.length;
  floats[SequenceField.temperature] = sampling.temperature;
  floats[SequenceField.topP] = sampling.topP;
  floats[SequenceField.minP] = sampling.minP;
  floats[SequenceField.repetitionPenalty] = sampling.repetitionPenalty;
  floats[SequenceField.presencePenalty] = sampling.presencePenalty;
  floats[SequenceField.frequencyPenalty] = sampling.frequencyPenalty;
  record[SequenceField.topK] = Math.min(sampling.topK, 2 ** 31 - 1);
  record[SequenceField.seedLow] = Number(BigInt.asIntN(32, sampling.seed));
  record[SequenceField.seedHigh] = Number(BigInt.asIntN(32, sampling.seed >> 32n));

  const biases = encodeBiases(sampling.logitBias);
  const bans = stopTokens.map((token): [number, number] => [token, -Infinity]);
  return {
    record,
    biases,
    earlyBiases: minTokens > 0 ? encodeBiases(new Map([...sampling.logitBias, ...bans])) : biases,
    allowed: sampling.allowedTokens ? Int32Array.from(new Set(sampling.allowedTokens)) : NO_WORDS,
  };
}
