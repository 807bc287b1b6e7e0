/**
 * A device whose "model" is a hash. It reads nothing but the step's bytes, and each key depends on the token, its
 * position and every earlier key, so a wrong block, slot, position or history changes every later token.
 * Its recurrent state is the last key, which it holds to the cache's.
 */

import assert from "node:assert/strict";
import type { GenerationRequest, TokenLogprobs } from "../../src/engine/api.js";
import type { StepLoopOptions } from "../../src/engine/step-loop.js";
import {
  FAILED_TOKEN,
  HEADER_WORDS,
  Header,
  MAX_DRAFTS,
  MAX_STEPS_IN_FLIGHT,
  NO_STATE,
  OUTPUT_WORDS,
  OutputField,
  RESULT_WORDS,
  ResultField,
  SEQUENCE_WORDS,
  SequenceField,
} from "../../src/program/step-layout.js";

export const VOCABULARY = 12;
/** Never drawn. In a prompt, it makes its key and all that attend to it NaN. */
export const POISON = VOCABULARY - 1;

const hash = (...values: number[]) =>
  values.reduce((state, value) => (state * 48_271 + value * 7919 + 13) % 1_000_003, 1);
const keyOf = (token: number, position: number, earlier: number[]) =>
  token === POISON ? Number.NaN : hash(token, position, ...earlier);

interface Draw {
  seed: bigint;
  temperature: number;
  biases: Map<number, number>;
  allowed: readonly number[];
  reply: number[];
  mask: number;
}

/** The one word of mask that the fake grammar gives after a reply. It always allows something. */
export const maskAfter = (reply: ArrayLike<number>) => (hash(...Array.from(reply)) % 2 ** POISON) | 1;

function draw(key: number, { seed, temperature, biases, allowed, reply, mask }: Draw) {
  const scores = Array.from({ length: POISON }, (_, token) => {
    if ((mask & (1 << token)) === 0) return -Infinity;
    if (allowed.length > 0 && !allowed.includes(token)) return -Infinity;
    return (hash(key * (token + 1), Number(seed % 1009n), temperature * 4, ...reply) % 97) + (biases.get(token) ?? 0);
  });
  const best = Math.max(...scores);
  return Number.isFinite(best) ? scores.indexOf(best) : FAILED_TOKEN;
}

function logprobsOf(key: number, token: number, topCount: number): TokenLogprobs {
  const top = Array.from({ length: topCount }, (_, i) => ({ token: (key + i) % VOCABULARY, logprob: -i - 0.5 }));
  return { token, logprob: -(hash(key, token) % 64) - 0.25, rank: 1 + (key % 5), top };
}

/** What the request gives when computed alone, with no cache, blocks or steps. */
export function reference(request: GenerationRequest) {
  const history = [...request.prompt];
  const keys: number[] = [];
  const nextKey = () => keys[keys.push(keyOf(history[keys.length], keys.length, keys)) - 1];
  const outcome = {
    tokens: [] as number[],
    logprobs: [] as TokenLogprobs[],
    promptLogprobs: undefined as TokenLogprobs[] | undefined,
    finish: "length",
  };
  const failure = { ...outcome, finish: "error" };
  const scored = history.slice(1).map((token) => logprobsOf(nextKey(), token, request.promptLogprobs ?? 0));
  if (request.promptLogprobs !== undefined) {
    if (keys.some(Number.isNaN)) return failure;
    outcome.promptLogprobs = scored;
  }
  while (outcome.tokens.length < request.maxTokens) {
    const key = nextKey();
    const { seed, temperature, logitBias, allowedTokens = [] } = request.sampling;
    const biases = new Map(logitBias);
    const early = !request.constraint && outcome.tokens.length < request.minTokens;
    if (early) for (const stop of request.stopTokens) biases.set(stop, -Infinity);
    const mask = request.constraint ? maskAfter(outcome.tokens) : -1;
    const token = draw(key, { seed, temperature, biases, allowed: allowedTokens, reply: outcome.tokens, mask });
    if (token === FAILED_TOKEN) return failure;
    history.push(token);
    outcome.tokens.push(token);
    if (request.logprobs !== undefined) outcome.logprobs.push(logprobsOf(key, token, request.logprobs));
    if (request.stopTokens.includes(token)) return { ...outcome, finish: "stop" };
  }
  return outcome;
}

const precedesDraft = (sequence: SequenceRecord, position: number) =>
  position - sequence.position < sequence.draftCount;

export class FakeDevice {
  /** Each step that was started, as its sequences' [position, rowCount]. */
  readonly steps: [number, number][][] = [];
  readonly queue: Int32Array[] = [];
  splitSteps = 0;
  private paused = false;
  /** Whether the draft for a position is right. */
  guessesRight = (position: number) => hash(position, this.steps.length) % 4 > 0;
  /** What a lookup reports after each draw. */
  match = (_slot: number) => 8;
  /** A step's time. */
  milliseconds = (_rows: number) => 1;
  private readonly history: number[][];
  /** The history that rows are embedded from. In a pipeline, draws do not reach it. */
  private readonly inputs: number[][];
  /** For each slot, which of its last drafts were right. */
  private readonly verdicts: boolean[][] = [];
  private readonly states = new Map<number, number>();
  /** Each key, and which step wrote it for which slot. */
  private readonly cache = new Map<number, { key: number; step: Int32Array; slot: number }>();

  constructor(
    private readonly options: StepLoopOptions,
    private readonly maxModelLength: number,
  ) {
    this.history = Array.from({ length: options.limits.sequences }, () => []);
    this.inputs = (options.stages ?? 1) > 1 ? this.history.map(() => []) : this.history;
  }

  get rowsComputed() {
    return this.steps.flat().reduce((sum, [, rows]) => sum + rows, 0);
  }

  run(step: Int32Array) {
    const { limits, stepsInFlight } = this.options;
    assert.equal(step[Header.words], step.length);
    for (const count of ["words", "tokens", "sequences", "outputs"] as const) {
      assert.ok(step[Header[count]] >= 1 && step[Header[count]] <= limits[count], `${count} is outside its limit`);
    }
    assert.ok(!this.paused, "the last step still lacks its masks");
    assert.ok(this.queue.push(step.slice()) <= Math.min(stepsInFlight, MAX_STEPS_IN_FLIGHT), "too many steps");
    assert.ok(step.length + step[Header.lateWords] <= limits.words, "the masks are outside the limit");
    this.paused = step[Header.lateWords] > 0;
    const sequences = this.sequencesOf(step);
    assert.equal(new Set(sequences.map(({ slot }) => slot)).size, sequences.length, "a slot is used twice");
    this.steps.push(sequences.map(({ position, rowCount }) => [position, rowCount]));
  }

  resume(lateWords: Int32Array) {
    const step = this.queue.pop() as Int32Array;
    assert.ok(this.paused);
    assert.deepEqual([lateWords.length, lateWords[0]], [step[Header.lateWords], step[Header.lateWords]]);
    this.queue.push(Int32Array.from([...step, ...lateWords]));
    this.paused = false;
    this.splitSteps++;
  }

  /** A step runs only now, as late as a real device could run it. */
  wait(results: Int32Array = new Int32Array(this.options.limits.outputs * RESULT_WORDS)) {
    const step = this.queue.shift() as Int32Array;
    assert.equal(step.length, step[Header.words] + step[Header.lateWords], "waiting for a paused step");
    const sequences = this.sequencesOf(step).map((sequence) => this.rewind(step, sequence));
    for (const { slot, newTokens, newTokenPosition, newTokenCount } of sequences) {
      for (let i = 0; i < newTokenCount; i++) {
        this.history[slot][newTokenPosition + i] = this.inputs[slot][newTokenPosition + i] = step[newTokens + i];
      }
    }
    const owners = [...step.subarray(step[Header.rowSequences]).subarray(0, step[Header.tokens])];
    const rows = owners.map((index, row) => {
      const sequence = sequences[index];
      assert.ok(row >= sequence.firstRow && row < sequence.firstRow + sequence.rowCount);
      const position = sequence.position + row - sequence.firstRow;
      const key = this.attend(step, sequence, position);
      return { sequence, position, key };
    });
    if (this.options.stateCount > 0)
      this.advanceStates(
        step,
        sequences,
        rows.map(({ key }) => key),
      );

    const floats = new Float32Array(results.buffer);
    results.fill(-7);
    for (let index = 0; index < step[Header.outputs]; index++) {
      const output = step.subarray(step[Header.outputRecords] + index * OUTPUT_WORDS);
      const { sequence, position, key } = rows[output[OutputField.row]];
      const history = this.history[sequence.slot];
      let token = Number.isNaN(key) ? FAILED_TOKEN : history[position + 1];
      const at = index * RESULT_WORDS;
      if (output[OutputField.draws]) {
        token = draw(key, this.drawOf(step, sequence, position));
        if (precedesDraft(sequence, position)) {
          const right = token === history[position + 1];
          this.verdicts[sequence.slot] ??= [];
          this.verdicts[sequence.slot][position - sequence.position] = right;
          results[at + ResultField.accepted] = Number(right);
        }
        results[at + ResultField.match] = this.match(sequence.slot);
        history[position + 1] = Math.max(token, 0);
      }
      results[at + ResultField.token] = token;
      if (output[OutputField.topCount] < 0) continue;
      const { logprob, rank, top } = logprobsOf(key, token, output[OutputField.topCount]);
      floats[at + ResultField.logprob] = logprob;
      results[at + ResultField.rank] = rank;
      for (const [i, alternative] of top.entries()) {
        results[at + ResultField.top + 2 * i] = alternative.token;
        floats[at + ResultField.top + 2 * i + 1] = alternative.logprob;
      }
    }
    return this.milliseconds(step[Header.tokens]);
  }

  private rewind(step: Int32Array, sequence: SequenceRecord) {
    const { slot, position, pendingDrafts, earlierStates } = sequence;
    assert.ok(pendingDrafts <= MAX_DRAFTS && sequence.draftCount <= MAX_DRAFTS);
    const accepted = pendingDrafts > 0 ? this.verdicts[slot].slice(0, pendingDrafts).indexOf(false) : -1;
    if (accepted < 0) return sequence;
    return { ...sequence, position: position - pendingDrafts + accepted, state: step[earlierStates + accepted] };
  }

  private advanceStates(step: Int32Array, sequences: SequenceRecord[], keys: number[]) {
    const savedBy = ({ savedStates, savedStateCount }: SequenceRecord) => [
      ...step.subarray(savedStates, savedStates + savedStateCount),
    ];
    const scratchOf = (sequence: SequenceRecord) =>
      this.options.drafts?.recurrent && sequence.draftCount > 0 ? [sequence.scratchState] : [];
    const written = sequences.flatMap((sequence) => [...savedBy(sequence), ...scratchOf(sequence)]);
    assert.equal(new Set(written).size, written.length, "a state is written twice");
    assert.ok(written.every((slot) => slot >= 0 && slot < this.options.stateCount));
    for (const sequence of sequences) {
      const { state, position, rowCount, firstRow } = sequence;
      const saved = savedBy(sequence);
      assert.ok(saved.length >= 1 && saved.length <= rowCount);
      assert.ok(saved.includes(state) || !written.includes(state), "a state is written while another reads it");
      if (position === 0) assert.equal(state, NO_STATE);
      else assert.equal(this.states.get(state), this.cache.get(this.cellOf(step, sequence, position - 1))?.key);
      for (const [i, slot] of saved.entries()) this.states.set(slot, keys[firstRow + rowCount - saved.length + i]);
      for (const slot of scratchOf(sequence)) this.states.set(slot, -1);
    }
  }

  private sequencesOf(step: Int32Array) {
    return Array.from({ length: step[Header.sequences] }, (_, index) => {
      const record = HEADER_WORDS + index * SEQUENCE_WORDS;
      const fields = Object.entries(SequenceField).map(([name, field]) => [name, step[record + field]]);
      return Object.fromEntries(fields) as SequenceRecord;
    });
  }

  private cellOf(step: Int32Array, { blocks }: SequenceRecord, position: number) {
    const { blockSize, blockCount } = this.options;
    const block = step[blocks + Math.floor(position / blockSize)];
    assert.ok(block >= 0 && block < blockCount);
    return block * blockSize + (position % blockSize);
  }

  private attend(step: Int32Array, sequence: SequenceRecord, position: number) {
    const { slot } = sequence;
    assert.ok(position + 1 < this.maxModelLength);
    const cell = (at: number) => this.cellOf(step, sequence, at);
    const earlier = Array.from({ length: position }, (_, at) => {
      const written = this.cache.get(cell(at));
      assert.ok(written && (written.step !== step || written.slot === slot), "a key is read before it is complete");
      return written.key;
    });
    const key = keyOf(this.inputs[slot][position], position, earlier);
    this.cache.set(cell(position), { key, step, slot });
    if (precedesDraft(sequence, position)) {
      const right = Math.max(0, draw(key, this.drawOf(step, sequence, position)));
      this.history[slot][position + 1] = this.guessesRight(position + 1) ? right : (right + 1) % POISON;
    }
    return key;
  }

  private drawOf(step: Int32Array, sequence: SequenceRecord, position: number): Draw {
    const floats = new Float32Array(step.buffer);
    const pairs = Array.from({ length: sequence.biasCount }, (_, i) => sequence.biases + 2 * i);
    const biases = new Map(pairs.map((at) => [step[at], floats[at + 1]]));
    const allowed = [...step.subarray(sequence.allowed, sequence.allowed + sequence.allowedCount)];
    assert.equal(biases.size + new Set(allowed).size, pairs.length + allowed.length, "a token is listed twice");
    return {
      seed: (BigInt(sequence.seedHigh >>> 0) << 32n) | BigInt(sequence.seedLow >>> 0),
      temperature: new Float32Array(Int32Array.of(sequence.temperature).buffer)[0],
      biases,
      allowed,
      mask: sequence.mask === 0 ? -1 : step[sequence.mask],
      reply: this.history[sequence.slot].slice(sequence.promptLength, position + 1),
    };
  }
}

type SequenceRecord = Record<keyof typeof SequenceField, number>;
