import type { LatentAttentionOp, Tensor } from "../../program/ops.js";
import { type AttentionCase, type AttentionData, attentionData, type Chunk } from "./attention-case.js";
import { type HostTensor, hash, randomRows, randomTensor } from "./random.js";
import { type HostNorm, randomNorm, type Testbed } from "./testbed.js";

export interface LatentSizes extends Pick<LatentAttentionOp, "keySize" | "ropeSize" | "valueSize"> {
  latentSize: number;
}

type Shared =
  "heads" | "blockSize" | "rope" | "activations" | "f8Cache" | "deadRows" | "strided" | "contexts" | "steps";

export interface LatentCase extends Pick<AttentionCase, Shared> {
  /** By default DeepSeek's. */
  sizes?: LatentSizes;
}

export interface LatentData extends LatentSizes, Pick<LatentAttentionOp, "scale" | "blockSize" | "cacheScale"> {
  /** The steps, their blocks and the rotation. */
  paging: AttentionData;
  latentNorm: HostNorm;
  /** Of DISTINCT_HEADS heads. */
  expansion: HostTensor;
  /** DISTINCT_LATENTS rows. */
  latents: HostTensor;
}

const DEEPSEEK_SIZES: LatentSizes = { latentSize: 512, keySize: 128, ropeSize: 64, valueSize: 128 };

// Heads take turns at a few expansions and tokens pick among a few latents, so that a reference can expand them all.
// Queries and rotated keys never repeat.
export const DISTINCT_HEADS = 3;
export const DISTINCT_LATENTS = 101;

export function latentIndex(sequence: number, position: number): number {
  return hash(position, sequence) % DISTINCT_LATENTS;
}

export function latentData(spec: LatentCase): LatentData {
  const { sizes = DEEPSEEK_SIZES, activations = "bf16", blockSize = 16 } = spec;
  const { latentSize, keySize, ropeSize, valueSize } = sizes;
  const spread = { mean: 0, deviation: latentSize ** -0.5 };
  return {
    ...sizes,
    blockSize,
    // Scores spread widely enough that a few keys stand out among thousands.
    scale: Math.fround(2 / Math.sqrt(keySize + ropeSize)),
    cacheScale: spec.f8Cache ? Math.fround(0.0313) : 1,
    paging: attentionData({ ...spec, blockSize, groupSize: spec.heads, headSize: ropeSize }),
    latentNorm: randomNorm("rms", latentSize, 1),
    expansion: randomTensor(activations, DISTINCT_HEADS * (keySize + valueSize), latentSize, 2, spread),
    latents: randomTensor(activations, DISTINCT_LATENTS, latentSize, 3, { mean: 0.1, deviation: 0.7 }),
  };
}

/** A row depends only on its sequence and position. */
export function latentRows(
  { heads, activations }: LatentCase,
  data: LatentData,
  chunks: readonly Chunk[],
): Record<"queries" | "compressed", HostTensor> {
  const tokens = chunks.flatMap(({ sequence, position, rows }) =>
    Array.from({ length: rows }, (_, row) => [sequence, position + row] as const),
  );
  const random = (columns: number, salt: number, deviation: number): HostTensor =>
    randomRows(activations ?? "bf16", tokens.length, columns, (row) => hash(hash(...tokens[row]), salt), [
      { mean: 0, deviation },
    ]);
  const compressed = random(data.latentSize + data.ropeSize, 0, 2);
  const latentBytes = data.latents.bytes.length / DISTINCT_LATENTS;
  for (const [row, token] of tokens.entries()) {
    const start = latentIndex(...token) * latentBytes;
    const latent = data.latents.bytes.subarray(start, start + latentBytes);
    compressed.bytes.set(latent, (row * compressed.bytes.length) / compressed.rows);
  }
  return { queries: random(heads * (data.keySize + data.ropeSize), 1, 1), compressed };
}

/** Not yet written. */
export function reserveLatentCache(bed: Testbed, spec: LatentCase, data: LatentData): Tensor {
  const columns = data.blockSize * (data.latentSize + data.ropeSize);
  return bed.reserve(spec.f8Cache ? "f8" : data.latents.dtype, data.paging.blocks.flat().length + 1, columns);
}

export function placeLatentAttention(
  bed: Testbed,
  spec: LatentCase,
  data: LatentData,
  cache: Tensor,
  chunks: readonly Chunk[],
): LatentAttentionOp {
  const { heads, strided } = spec;
  const { keySize, ropeSize, valueSize, scale, blockSize, cacheScale } = data;
  const { queries, compressed } = latentRows(spec, data, chunks);
  const rows = queries.rows + (spec.deadRows ?? 0);
  const { frequencies } = data.paging;
  return {
    op: "latentAttention",
    queries: bed.tensor(queries, rows, strided ? 8 : 0),
    compressed: bed.tensor(compressed, rows, strided ? 40 : 0),
    ...{ heads, keySize, ropeSize, valueSize, scale, cache, blockSize, cacheScale },
    latentNorm: bed.norm(data.latentNorm),
    rope: frequencies && { frequencies: bed.dense(frequencies), gain: spec.rope ?? 1 },
    expansion: bed.matrix(data.expansion, heads * (keySize + valueSize)),
    drafts: chunks[0].rows > 1,
    output: bed.poisoned(queries.dtype, rows, heads * valueSize, strided ? 24 : 0),
  };
}
