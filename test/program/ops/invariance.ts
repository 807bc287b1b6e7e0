/** Checks that a row gets the same bits whatever shares its step. */

import { expect } from "vitest";
import {
  type AttentionCase,
  attentionData,
  attentionStep,
  placeAttention,
  reserveCache,
} from "../../../src/bench/kernels/attention-case.js";
import { INPUT_PERIOD, type LinearCase, linearData, placeLinear } from "../../../src/bench/kernels/linear-case.js";
import { decodeStep } from "../../../src/program/build-step.js";
import { expectRows, readRows } from "./compare.js";
import type { Target } from "./targets.js";

type Schedule = Pick<AttentionCase, "contexts" | "steps">;
export type AttentionShape = Omit<AttentionCase, keyof Schedule>;

export function expectSameInAnyBatch([first, second]: Target[], spec: LinearCase, rowCounts: number[]) {
  const data = linearData(spec);
  const alone = first.use((bed) => {
    const op = placeLinear(bed, spec, data);
    bed.run([op], decodeStep(INPUT_PERIOD));
    return readRows(bed, op.output, INPUT_PERIOD);
  });
  second.use((bed) => {
    const op = placeLinear(bed, spec, data);
    for (const rows of [...rowCounts, spec.rows]) {
      bed.write(op.output);
      bed.run([op], decodeStep(rows));
      expectRows(bed, op.output, rows, (row) => ({ values: alone[row % INPUT_PERIOD] }), { label: `${rows} rows` });
    }
  });
}

/** Takes the sizes in turn until the sequence is whole. */
function chunked(length: number, sizes: number[]) {
  const chunks: number[] = [];
  for (let left = length; left > 0; left -= chunks[chunks.length - 1]) {
    chunks.push(Math.min(left, sizes[chunks.length % sizes.length]));
  }
  return chunks;
}

/** The first sequence's outputs. */
export function attendByHeads(target: Target, spec: AttentionCase) {
  return target.use((bed) => {
    const data = attentionData(spec);
    const cache = bed.write(reserveCache(bed, spec, data));
    return data.steps.flatMap((chunks) => {
      const op = placeAttention(bed, spec, data, cache, chunks);
      bed.run([op], attentionStep(op, data, chunks));
      return readRows(bed, op.output, chunks[0].rows);
    });
  });
}

/** The first chunking runs alone, and each other beside a second sequence. */
export function expectSameInAnyChunks<Shape>(
  [first, second]: Target[],
  shape: Shape,
  length: number,
  [largest, ...chunkings]: number[][],
  attend: (target: Target, spec: Shape & Schedule) => Float32Array[],
) {
  const bytesOf = (row: Float32Array) => Buffer.from(row.buffer, row.byteOffset, row.byteLength);
  const alone = attend(first, { ...shape, contexts: [0], steps: chunked(length, largest).map((rows) => [rows]) });
  expect(alone.every((row) => row.every(Number.isFinite))).toBe(true);
  for (const sizes of chunkings) {
    const steps = chunked(length, sizes).map((rows, index) => [rows, index % 3]);
    const pieces = attend(second, { ...shape, contexts: [0, 0], steps });
    const differing = alone.flatMap((row, position) =>
      bytesOf(row).equals(bytesOf(pieces[position])) ? [] : position,
    );
    expect(differing.slice(0, 20), `positions that differ in chunks of ${sizes}`).toEqual([]);
  }
}
