import { expect } from "vitest";
import { bufferBytes, POISON, type Testbed } from "../../../src/bench/kernels/testbed.js";
import { DTYPE_BYTES, type Tensor } from "../../../src/program/ops.js";
import { BF16_LARGEST, F32_SLACK, valuesOf } from "./numbers.js";

/** Reads the first rows of a testbed's tensor, and fails if anything round it or between its rows was written. */
export function readRowBytes(bed: Testbed, tensor: Tensor, rows = tensor.rows) {
  const image = new Uint8Array(bufferBytes(tensor));
  bed.device.download(tensor.buffer, 0, image);
  const pitch = tensor.stride * DTYPE_BYTES[tensor.dtype];
  const width = tensor.columns * DTYPE_BYTES[tensor.dtype];
  const rowStart = (row: number) => tensor.offset + row * pitch;
  for (let row = 0; row <= tensor.rows; row++) {
    const start = row === 0 ? 0 : rowStart(row - 1) + width;
    const stray = image.subarray(start, row < tensor.rows ? rowStart(row) : undefined).findIndex((x) => x !== POISON);
    if (stray < 0) continue;
    expect.fail(row === 0 ? "wrote before the tensor" : `wrote ${stray} bytes past the end of row ${row - 1}`);
  }
  return Array.from({ length: rows }, (_, row) => image.subarray(rowStart(row), rowStart(row) + width));
}

export function readRows(bed: Testbed, tensor: Tensor, rows = tensor.rows) {
  return readRowBytes(bed, tensor, rows).map((bytes) => valuesOf({ dtype: tensor.dtype, bytes }));
}

/** Part of an output row, before its last rounding. A NaN tolerance asks only for a number. */
export interface Expected {
  values: ArrayLike<number>;
  tolerances?: ArrayLike<number>;
}

function summarizeIndices(indices: Set<number>) {
  const runs: number[][] = [];
  for (const index of [...indices].sort((a, b) => a - b)) {
    const last = runs.at(-1);
    if (last?.[1] === index - 1) last[1] = index;
    else runs.push([index, index]);
  }
  const shown = runs.slice(0, 8).map(([first, last]) => (first === last ? `${first}` : `${first}-${last}`));
  return `${shown.join(", ")}${runs.length > shown.length ? `, ... ${runs.at(-1)?.[1]}` : ""} (${indices.size})`;
}

/**
 * Compares every live row with what it should hold, allowing for one rounding to the tensor's type (for f8, one step).
 * Rows with no tolerances must be exact. `scale` is an f8 output's.
 */
export function expectRows(
  bed: Testbed,
  tensor: Tensor,
  rows: number,
  expectedOf: (row: number) => Expected,
  { scale = 1, label = "output" } = {},
) {
  const f8 = tensor.dtype === "f8";
  const share = f8 ? 1 / 8 : tensor.dtype === "bf16" ? BF16_LARGEST : F32_SLACK;
  const [floor, limit] = f8 ? [2 ** -9 * scale, 448 * scale] : [0, Infinity];
  const [badRows, badColumns] = [new Set<number>(), new Set<number>()];
  let [bad, missing, worst, worstReport] = [0, 0, -1, ""];
  for (const [row, stored] of readRows(bed, tensor, rows).entries()) {
    const { values, tolerances } = expectedOf(row);
    for (let column = 0; column < stored.length; column++) {
      const got = stored[column] * scale;
      const want = Math.max(-limit, Math.min(limit, values[column]));
      const allowed = tolerances ? tolerances[column] * (1 + share) + Math.abs(want) * share + floor : 0;
      const error = Math.abs(got - want);
      if (error <= allowed || (Number.isNaN(allowed) && !Number.isNaN(got))) continue;
      bad++;
      badRows.add(row);
      badColumns.add(column);
      if (Number.isNaN(got)) missing++;
      const excess = Number.isNaN(got) ? 0 : error / allowed;
      if (excess <= worst) continue;
      worst = excess;
      worstReport = `row ${row}, column ${column}: got ${got.toPrecision(6)}, want ${want.toPrecision(6)} ± ${allowed.toPrecision(2)}`;
    }
  }
  if (bad === 0) return;
  expect.fail(
    `${label}: ${bad} of ${rows} x ${tensor.columns} wrong (${((100 * bad) / rows / tensor.columns).toPrecision(3)}%), ` +
      `${missing} of them NaN or unwritten. Worst at ${worstReport}. ` +
      `Rows ${summarizeIndices(badRows)}; columns ${summarizeIndices(badColumns)}`,
  );
}
