/** Inputs are all one, and block b of the weights is all 2^b. A scale that strays by one row or column shows at once. */

import { describe, expect, test } from "vitest";
import { Checkpoint } from "../../src/checkpoint/checkpoint.js";
import { lengthOf, span } from "../../src/checkpoint/range.js";
import type { StoredTensor } from "../../src/checkpoint/stored-tensor.js";
import { ColumnParallelLinear, RowParallelLinear } from "../../src/layers/linear.js";
import { Moe } from "../../src/layers/moe.js";
import { splitMlp } from "../../src/layers/partition.js";
import type { Shard } from "../../src/layers/shard.js";
import { leadingZeros } from "../../src/quant/layout.js";
import { roundTo } from "../support/stored-tensors.js";
import { type DeviceChoice, type LayerRun, runLayer, sumOfRanks } from "./layer-rig.js";

const BLOCK = 128;
const WHOLE = 512;
const F8_ONE = 0x38;
const EXPERTS = 4;
/** A norm turns these into ones, and as a residual they are too small to show. */
const FAINT = 2 ** -20;

type ScaleAt = (rowBlock: number, columnBlock: number) => number;
const ONE: ScaleAt = () => 1;
const BY_ROW: ScaleAt = (block) => 2 ** block;
const BY_COLUMN: ScaleAt = (_, block) => 2 ** block;

function tensor(
  name: string,
  dtype: string,
  shape: number[],
  { buffer }: Uint8Array | Float32Array,
): StoredTensor<string> {
  const view = (position: number, length: number) => new Uint8Array(buffer, position, length);
  const source = {
    read: async (position: number, scratch: Uint8Array) => view(position, scratch.length),
    readSync: (position: number, target: Uint8Array) => target.set(view(position, target.length)),
  };
  return { name, dtype, shape, source, position: 0 };
}

/** The first `ones` codes of each row are 1, and the rest 0. */
function blockModule(name: string, [rows, columns]: number[], scaleAt: ScaleAt, ones = columns) {
  const codes = new Uint8Array(rows * columns);
  for (let row = 0; row < rows; row++) codes.fill(F8_ONE, row * columns, row * columns + ones);
  const grid = [rows, columns].map((size) => Math.ceil(size / BLOCK));
  const scales = new Float32Array(grid[0] * grid[1]).map((_, i) => scaleAt(Math.floor(i / grid[1]), i % grid[1]));
  return [
    tensor(`${name}.weight`, "F8_E4M3", [rows, columns], codes),
    tensor(`${name}.weight_scale_inv`, "F32", grid, scales),
  ];
}

function unitNorm(shard: Shard, columns: number) {
  return { kind: "rms", weight: shard.memory.floats(new Float32Array(columns).fill(1)), epsilon: 0 } as const;
}

interface Example extends Pick<LayerRun, "build" | "plan"> {
  tensors: StoredTensor<string>[];
  input: number;
  expected: Float32Array;
  /** Each rank gives some of the columns, and not a part of each. */
  sideBySide?: boolean;
}

/** Column n is 512 · 2^⌊n / 128⌋. */
const steps = (n: number) => new Float32Array(n).map((_, column) => WHOLE * 2 ** Math.floor(column / BLOCK));
/** Every column is the sum of 2^⌊k / 128⌋. */
const stepSums = (k: number) => new Float32Array(WHOLE).fill(steps(k).reduce((sum, step) => sum + step / WHOLE, 0));

/** 2112 is two modules fused, as in DeepSeek-V3. */
function columnParallel(n: number): Example {
  const parts = n === 2112 ? [span(0, 1536), span(1536, 576)] : [span(0, n)];
  const build: Example["build"] = (shard) => {
    const own = splitMlp(n, shard.group);
    const pieces = parts.flatMap((part, index) => {
      const source = shard.modules.linear(`part${index}`, { rows: lengthOf(part), columns: WHOLE }, false);
      const [start, end] = [Math.max(own.start, part.start), Math.min(own.end, part.end)];
      return start < end ? [{ source, rows: span(start - part.start, end - start), targetRow: start - own.start }] : [];
    });
    const layer = new ColumnParallelLinear(shard, { rows: lengthOf(own), pieces });
    return [WHOLE, (recorder, input) => layer.forward(recorder, input, unitNorm(shard, WHOLE))];
  };
  const tensors = parts.flatMap((part, index) =>
    blockModule(`part${index}`, [lengthOf(part), WHOLE], (block) => 2 ** (part.start / BLOCK + block)),
  );
  return { tensors, build, input: 1, expected: steps(n), sideBySide: true };
}

function rowParallel([rows, columns]: number[], scaleAt: ScaleAt, expected: Float32Array): Example {
  const build: Example["build"] = (shard) => {
    const source = shard.modules.linear("layer", { rows, columns }, false);
    const own = splitMlp(columns, shard.group);
    const layer = new RowParallelLinear(shard, source, own);
    const zeros = (tokens: number) => shard.memory.zeros("bf16", tokens, rows);
    return [
      leadingZeros(source, own) + lengthOf(own),
      (recorder, input) => layer.forward(recorder, input, zeros(input.rows), 1),
    ];
  };
  return { tensors: blockModule("layer", [rows, columns], scaleAt), build, input: 1, expected };
}

/** Each gate is silu(32) = 32, and each up is its scale / 32. Every token takes all the experts, in equal parts. */
function experts([hidden, width]: number[], up: ScaleAt, down: ScaleAt, expected: Float32Array): Example {
  const tensors = Array.from({ length: EXPERTS }, (_, index) => [
    ...blockModule(`moe.experts.${index}.gate_proj`, [width, hidden], ONE, 32),
    ...blockModule(`moe.experts.${index}.up_proj`, [width, hidden], (row, column) => up(row, column) / 32, 1),
    ...blockModule(`moe.experts.${index}.down_proj`, [hidden, width], down),
  ]).flat();
  tensors.push(tensor("moe.gate.weight", "F32", [EXPERTS, hidden], new Float32Array(EXPERTS * hidden)));
  const routing = { experts: EXPERTS, chosen: EXPERTS, scores: "softmax", normalize: true, scale: 1 } as const;
  const build: Example["build"] = (shard) => {
    const layer = new Moe(shard, { name: "moe", norm: unitNorm(shard, hidden), hidden, width, routing });
    return [hidden, (recorder, input) => layer.forward(recorder, input, 1)];
  };
  return { tensors, build, input: FAINT, expected };
}

const EXAMPLES: Record<string, (size: number) => Example> = {
  "a column-parallel linear's N": columnParallel,
  "a row-parallel linear's N": (n) => rowParallel([n, WHOLE], BY_ROW, steps(n)),
  "a row-parallel linear's K": (k) => rowParallel([WHOLE, k], BY_COLUMN, stepSums(k)),
  "the experts' up N": (n) => experts([WHOLE, n], BY_ROW, ONE, stepSums(n)),
  "the experts' down N": (n) => experts([n, WHOLE], ONE, BY_ROW, steps(n)),
  "the experts' down K": (k) => experts([WHOLE, k], ONE, BY_COLUMN, stepSums(k)),
  "whole experts' down N": (n) => ({ ...experts([n, WHOLE], ONE, BY_ROW, steps(n)), plan: { expertParallel: true } }),
};

/** `rowCounts` should reach each of the device's GEMM kernels. */
export function testRaggedBlocks(device: DeviceChoice, rowCounts: number[]) {
  describe.each(Object.keys(EXAMPLES))("ragged blocks in %s", (name) => {
    test.each([448, 576, 2112])("of %i are exact on 1 to 4 ranks", async (size) => {
      const { tensors, input, expected, sideBySide, ...layer } = EXAMPLES[name](size);
      const checkpoint = new Checkpoint(new Map(tensors.map((stored) => [stored.name, stored])));
      const wanted = roundTo("BF16", expected).join();
      for (const ranks of [1, 2, 3, 4]) {
        const run = { checkpoint, format: "block", ranks, rowCounts, inputAt: () => input, ...layer } as const;
        for (const rows of await runLayer(device, run)) {
          const results = rows.map((parts) =>
            sideBySide ? parts.join() : roundTo("BF16", sumOfRanks(parts, expected.length)).join(),
          );
          expect([...new Set(results)], `${ranks} ranks, ${rows.length} rows`).toEqual([wanted]);
        }
      }
    });
  });
}
