/** Drafting heads whose drafts transformers' layers have computed: see heads/make.py. */

import { readFile } from "node:fs/promises";
import { join } from "node:path";
import type { TestFormat } from "../support/checkpoint-formats.js";
import { type TestConfig, writeCheckpointFiles } from "../support/checkpoints.js";
import { type FixtureTensors, tensorsOf, writeFixture } from "../support/fixtures.js";

interface HeadFixture {
  /** Null for a layer that is part of the model's checkpoint. */
  config: TestConfig | null;
  tensors: FixtureTensors;
  allowed: number[];
  prompt: number[];
  /** Greedy, among the allowed tokens. */
  reply: number[];
  /** Those that follow each token of the reply. */
  drafts: number[][];
}

const FIRST_SEED = 1000;

/** Writes the model and its head, and gives what --speculative-config needs to use that. */
export async function writeHead(folder: string, kind: string, family: string, format: TestFormat = "bf16") {
  const file = new URL(`heads/${kind}-${family}.json`, import.meta.url);
  const { config, tensors: table, ...expected }: HeadFixture = JSON.parse(await readFile(file, "utf8"));
  const tensors = tensorsOf(table, config ? "bf16" : format, FIRST_SEED);
  const model = await writeFixture(join(folder, "model"), family, format, (stored) => {
    if (!config) for (const [name, tensor] of tensors) stored.set(name, tensor);
  });
  if (!config) return { ...expected, folder: model.folder, drafter: { method: "mtp" } };
  const rows = config.draft_vocab_size;
  tensors.set("d2t", { dtype: "I64", shape: [rows], values: Float32Array.from({ length: rows }, (_, row) => 2 * row) });
  await writeCheckpointFiles(join(folder, "head"), config, tensors);
  return { ...expected, folder: model.folder, drafter: { method: "eagle3", model: join(folder, "head") } };
}
