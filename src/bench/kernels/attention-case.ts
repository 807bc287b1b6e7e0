import { buildStep } from "../../program/build-step.js";
import type { AttentionOp, Tensor } from "../../program/ops.js";
import { type HostTensor, hash, hostTensor, randomRows, type Spread } from "./random.js";
import { type HostNorm, randomNorm, type Testbed } from "./testbed.js";

export interface AttentionCase {
  heads: number;
  headSize: number;
  groupSize: number;
  groupOffset?: number;
  /** By default 16. */
  blockSize?: number;
  window?: number;
  norms?: boolean;
  /** The rotation's gain. Without it, nothing is rotated. */
  rope?: number;
  /** How many of a head's dimensions are rotated. By default, all. */
  rotated?: number;
  gated?: boolean;
  /** By default bf16. */
  activations?: "f32";
  f8Cache?: boolean;
  f8Output?: boolean;
  /** Of all queries, keys and values. Away from zero, rounding errors in long sums add up. */
  mean?: number;
  deadRows?: number;
  strided?: boolean;
  /** How many tokens each sequence has in the cache before the first step. */
  contexts: readonly number[];
  /** How many of them are the first sequence's tokens, in its blocks. */
  shared?: readonly number[];
  /** For each step, the rows that each sequence computes. 0 leaves it out. */
  steps: readonly (readonly number[])[];
}

/** Rows that one sequence computes in one step. */
export interface Chunk {
  sequence: number;
  position: number;
  rows: number;
}

export interface AttentionData extends Pick<AttentionOp, "kvHeads" | "scale" | "keyScale" | "valueScale"> {
  queryNorm?: HostNorm;
  keyNorm?: HostNorm;
  frequencies?: HostTensor;
  /** The final length of each sequence, and its shuffled block ids. */
  lengths: number[];
  blocks: number[][];
  steps: Chunk[][];
}

const ATTENTION_OUTPUT_SCALE = 0.0057;
const DEFAULT_BLOCK_SIZE = 16;
const ROPE_BASE = 500_000;

function kvHeadsOf({ heads, groupSize, groupOffset = 0 }: AttentionCase): number {
  return Math.ceil((heads + groupOffset) / groupSize);
}

export function qkvColumnsOf(spec: AttentionCase): number {
  return ((spec.gated ? 2 : 1) * spec.heads + 2 * kvHeadsOf(spec)) * spec.headSize;
}

export function attentionData(spec: AttentionCase): AttentionData {
  const { headSize, rotated = headSize, blockSize = DEFAULT_BLOCK_SIZE } = spec;
  const lengths = [...spec.contexts];
  const steps = spec.steps.map((counts) =>
    counts.flatMap((rows, sequence) => {
      lengths[sequence] += rows;
      return rows > 0 ? [{ sequence, position: lengths[sequence] - rows, rows }] : [];
    }),
  );
  const sharedBlocks = (sequence: number): number =>
    sequence === 0 ? 0 : Math.floor((spec.shared?.[sequence] ?? 0) / blockSize);
  const counts = lengths.map((length, sequence) => Math.ceil(length / blockSize) - sharedBlocks(sequence));
  // Block 0 is never written, so a kernel that falls back on it reads poison.
  const ids = Array.from({ length: counts.reduce((sum, count) => sum + count) }, (_, index) => index + 1);
  ids.sort((a, b) => hash(a) - hash(b));
  const own = counts.map((count) => ids.splice(0, count));
  const frequencies = Float32Array.from({ length: rotated / 2 }, (_, pair) => ROPE_BASE ** ((-2 * pair) / rotated));
  return {
    kvHeads: kvHeadsOf(spec),
    // Scores spread widely enough that a few keys stand out.
    scale: Math.fround(1.5 / Math.sqrt(headSize)),
    keyScale: spec.f8Cache ? Math.fround(0.0213) : 1,
    valueScale: spec.f8Cache ? Math.fround(0.0137) : 1,
    queryNorm: spec.norms ? randomNorm("rms", headSize, 1) : undefined,
    keyNorm: spec.norms ? randomNorm("rms", headSize, 3) : undefined,
    frequencies: spec.rope ? hostTensor("f32", 1, frequencies) : undefined,
    lengths,
    blocks: own.map((blocks, sequence) => [...own[0].slice(0, sharedBlocks(sequence)), ...blocks]),
    steps,
  };
}

/** A row depends only on its sequence and position. */
export function qkvRows(spec: AttentionCase, chunks: readonly Chunk[]): HostTensor {
  const seeds = chunks.flatMap(({ sequence, position, rows }) =>
    Array.from({ length: rows }, (_, row) =>
      hash(position + row < (spec.shared?.[sequence] ?? 0) ? 0 : sequence, position + row),
    ),
  );
  const spreads: Spread[] = [1, 0.7].map((deviation) => ({ mean: spec.mean ?? 0, deviation }));
  return randomRows(spec.activations ?? "bf16", seeds.length, qkvColumnsOf(spec), (row) => seeds[row], spreads);
}

/** Not yet written. */
export function reserveCache(bed: Testbed, spec: AttentionCase, data: AttentionData): Tensor {
  const columns = 2 * data.kvHeads * (spec.blockSize ?? DEFAULT_BLOCK_SIZE) * spec.headSize;
  return bed.reserve(
    spec.f8Cache ? "f8" : (spec.activations ?? "bf16"),
    new Set(data.blocks.flat()).size + 1,
    columns,
    -1,
  );
}

export function placeAttention(
  bed: Testbed,
  spec: AttentionCase,
  data: AttentionData,
  cache: Tensor,
  chunks: readonly Chunk[],
): AttentionOp {
  const { heads, headSize, groupSize, strided } = spec;
  const { kvHeads, scale, keyScale, valueScale } = data;
  const qkv = qkvRows(spec, chunks);
  const rows = qkv.rows + (spec.deadRows ?? 0);
  return {
    op: "attention",
    qkv: bed.tensor(qkv, rows, strided ? 8 : 0),
    ...{ heads, kvHeads, headSize, groupSize, scale, cache, keyScale, valueScale },
    gated: spec.gated,
    groupOffset: spec.groupOffset ?? 0,
    queryNorm: data.queryNorm && bed.norm(data.queryNorm),
    keyNorm: data.keyNorm && bed.norm(data.keyNorm),
    rope: data.frequencies && { frequencies: bed.dense(data.frequencies), gain: spec.rope ?? 1 },
    window: spec.window ?? 0,
    blockSize: spec.blockSize ?? DEFAULT_BLOCK_SIZE,
    output: bed.poisoned(spec.f8Output ? "f8" : qkv.dtype, rows, heads * headSize, strided ? 24 : 0),
    outputScale: spec.f8Output ? ATTENTION_OUTPUT_SCALE : undefined,
  };
}

export function attentionStep(
  { blockSize }: Pick<AttentionOp, "blockSize">,
  data: AttentionData,
  chunks: readonly Chunk[],
): Int32Array {
  return buildStep(
    chunks.map(({ sequence, position, rows }) => {
      const blocks = data.blocks[sequence].slice(0, Math.ceil((position + rows) / blockSize));
      return { slot: sequence, position, rows, blocks };
    }),
  );
}
