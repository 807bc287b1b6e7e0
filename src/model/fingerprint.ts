import { createHash } from "node:crypto";
import { join } from "node:path";
import pLimit from "p-limit";
import { listWeightFiles } from "../checkpoint/folder.js";
import { SafetensorsFile } from "../checkpoint/safetensors.js";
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
  const descriptions: string[][] = [];
  for (const name of await listWeightFiles(folder)) {
    const file = new SafetensorsFile(join(folder, name));
    try {
      descriptions.push(await pLimit(PARALLEL_READS).map(file.listTensors(), describe));
    } finally {
      file.close();
    }
  }
  return createHash("sha256").update(descriptions.flat().sort().join("\n")).digest("hex").slice(0, 16);
}
