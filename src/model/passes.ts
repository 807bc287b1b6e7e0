import {
  HEADER_WORDS,
  Header,
  NO_STATE,
  OUTPUT_WORDS,
  OutputField,
  SEQUENCE_WORDS,
  SequenceField,
  type StepLimits,
} from "../program/step-layout.js";
import type { StepRunner } from "./api.js";

/** A sequence that drafts takes two of the step's outputs or more, and one row of a pass. */
export function passLimits(limits: StepLimits): StepLimits {
  const rows = Math.min(limits.sequences, Math.ceil(limits.outputs / 2));
  return { ...limits, tokens: rows, sequences: rows, outputs: rows };
}

/** The longest run of drafts in a step. */
function countPasses(step: Int32Array): number {
  let most = 0;
  for (let index = 0; index < step[Header.sequences]; index++) {
    most = Math.max(most, step[HEADER_WORDS + index * SEQUENCE_WORDS + SequenceField.draftCount]);
  }
  return most;
}

/** The first pass starts where the step does. It and the others write only the scratch slot, and go on from there. */
function useScratchState(pass: Int32Array, record: number, draft: number): void {
  pass[record + SequenceField.savedStates] = record + SequenceField.scratchState;
  pass[record + SequenceField.savedStateCount] = 1;
  const earlier = pass[record + SequenceField.earlierStates];
  const scratch = pass[record + SequenceField.scratchState];
  if (draft === 0 || earlier === 0 || scratch === NO_STATE) return;
  pass[record + SequenceField.state] = scratch;
  pass.fill(scratch, earlier, earlier + pass[record + SequenceField.pendingDrafts]);
}

/**
 * The step that draws draft number `draft` of each sequence that has one, with the sequence's own sampling and
 * noise. It is laid over a copy of the step that verifies them, at the start of `pass`, so the lists stay in place.
 */
function encodePass(step: Int32Array, draft: number, pass: Int32Array): Int32Array {
  pass.set(step.subarray(0, step[Header.words]));
  let rows = 0;
  for (let index = 0; index < step[Header.sequences]; index++) {
    const source = HEADER_WORDS + index * SEQUENCE_WORDS;
    if (step[source + SequenceField.draftCount] <= draft) continue;
    const record = HEADER_WORDS + rows * SEQUENCE_WORDS;
    pass.copyWithin(record, source, source + SEQUENCE_WORDS);
    pass[record + SequenceField.firstRow] = rows;
    pass[record + SequenceField.rowCount] = 1;
    pass[record + SequenceField.position] += draft;
    pass[record + SequenceField.draftCount] = 0;
    useScratchState(pass, record, draft);
    pass[step[Header.rowSequences] + rows] = rows;
    const output = step[Header.outputRecords] + rows * OUTPUT_WORDS;
    pass[output + OutputField.row] = rows++;
    pass[output + OutputField.draws] = 1;
    pass[output + OutputField.topCount] = -1;
  }
  pass[Header.tokens] = pass[Header.sequences] = pass[Header.outputs] = rows;
  pass[Header.lateWords] = 0;
  return pass.subarray(0, step[Header.words]);
}

/** Starts each step with the passes that draw its drafts. They count as part of it, and the host never sees their results. */
export function withPasses(
  model: StepRunner,
  limits: StepLimits,
  runPass: (pass: Int32Array, last: boolean) => void,
): StepRunner {
  const pass = new Int32Array(limits.words);
  const countsInFlight: number[] = [];
  return {
    ...model,
    run(step): void {
      const count = countPasses(step);
      for (let draft = 0; draft < count; draft++) runPass(encodePass(step, draft, pass), draft === count - 1);
      model.run(step);
      countsInFlight.push(count);
    },
    wait(results): number {
      let milliseconds = 0;
      for (let left = countsInFlight.shift() ?? 0; left > 0; left--) milliseconds += model.wait();
      return milliseconds + model.wait(results);
    },
  };
}
