import { listTensorNames, openCheckpoint } from "../checkpoint/folder.js";
import type { JsonObject } from "../checkpoint/json.js";
import { TILES } from "./scales.js";

export const VECTOR_SCALES = "weight_scale_inv";

/** mistral.rs's format is block FP8 with blocks of one row, whose scales are one flat list. */
export const VECTOR_FP8: JsonObject = {
  quant_method: "fp8",
  activation_scheme: "dynamic",
  weight_block_size: [TILES.vector.rows, TILES.vector.columns],
};

async function holdsVectorScales(folder: string): Promise<boolean> {
  const name = (await listTensorNames(folder)).find((tensor) => tensor.endsWith(`.${VECTOR_SCALES}`));
  if (!name) return false;
  const checkpoint = await openCheckpoint(folder);
  const flat = checkpoint.peek(name)?.shape.length === 1;
  checkpoint.close();
  return flat;
}

/** No config declares the format, so the list is what tells it. Faults in the files are for the loader to report. */
export async function detectVectorFp8(folder: string): Promise<JsonObject | undefined> {
  return (await holdsVectorScales(folder).catch(() => false)) ? VECTOR_FP8 : undefined;
}
