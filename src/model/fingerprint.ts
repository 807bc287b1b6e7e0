import { createHash } from "node:crypto";
import pLimit from "p-limit";
import { openCheckpoint } from "../checkpoint/folder.js";
import { elementCount, type StoredTensor } from "../checkpoint/stored-tensor.js";
import type { ModelSource } from "./api.js";

const SAMPLE_BYTES = 1024;
/** Enough to keep Node's thread pool busy. */
const PARALLEL_READS = 8;

async function describe({ name, dtype, shape, source, position }: StoredTensor<string>): Promise<string> {
  // Whatever its type, a tensor has this many bytes. The sample avoids its start, where an embedding has blank rows.
  const bytes = elementCount(shape);
  const sample = Buffer.alloc(Math.min(bytes, SAMPLE_BYTES));
  await source.read(position + Math.floor((bytes - sample.length) / 2), sample);
  return `${name} ${dtype} ${shape} ${createHash("sha256").update(sample).digest("hex")}`;
}

/**
 * Tells checkpoints apart by every tensor's name, type, shape and a sample of its bytes: a whole hash would take as
 * long as loading. It does not depend on how the tensors are spread over files.
 */
export async function fingerprintWeights({ folder, dummy }: ModelSource): Promise<string | undefined> {
  if (dummy || folder === undefined) return undefined;
  const checkpoint = await openCheckpoint(folder);
  const reading = pLimit(PARALLEL_READS).map(checkpoint.list(), describe);
  const descriptions = await reading.finally(() => checkpoint.close());
  return createHash("sha256").update(descriptions.sort().join("\n")).digest("hex").slice(0, 16);
}
