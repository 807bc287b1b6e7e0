import { existsSync } from "node:fs";
import { isAbsolute, join } from "node:path";
import { UserError } from "../errors.js";
import { Checkpoint } from "./checkpoint.js";
import { isJsonObject, readOptionalJson } from "./json.js";
import { SafetensorsFile } from "./safetensors.js";

export const SINGLE_FILE = "model.safetensors";
export const INDEX_FILE = "model.safetensors.index.json";
/** Where NVIDIA's Model Optimizer declares a format. */
export const QUANTIZATION_FILE = "hf_quant_config.json";

/** From each tensor's name to its file's. */
type WeightMap = Map<string, string>;

class FolderCheckpoint extends Checkpoint {
  private readonly files: SafetensorsFile[] = [];

  /** Where files repeat a tensor, the index says which one counts. */
  add(folder: string, name: string, weightMap: WeightMap): void {
    const file = new SafetensorsFile(join(folder, name));
    this.files.push(file);
    for (const tensor of file.listTensors()) {
      if ((weightMap.get(tensor.name) ?? name) !== name) continue;
      if (this.has(tensor.name))
        throw new UserError(`Tensor ${tensor.name} is in both ${file.path} and an earlier file`);
      this.tensors.set(tensor.name, tensor);
    }
  }

  override close(): void {
    for (const file of this.files.splice(0)) file.close();
  }
}

/** Judged by the name alone: in the hub's cache every file is a link that leads out of the folder. */
function staysInside(file: unknown): file is string {
  return typeof file === "string" && !isAbsolute(file) && !file.split(/[/\\]/).includes("..");
}

async function readWeightMap(folder: string): Promise<WeightMap> {
  const path = join(folder, INDEX_FILE);
  const index = await readOptionalJson(path);
  if (!index) {
    if (existsSync(join(folder, SINGLE_FILE))) return new Map();
    throw new UserError(`${folder} has neither ${SINGLE_FILE} nor ${INDEX_FILE}; weights must be in safetensors files`);
  }
  if (!isJsonObject(index.weight_map)) throw new UserError(`${path} has no weight_map`);
  return new Map(
    Object.entries(index.weight_map).map(([tensor, file]) => {
      if (staysInside(file)) return [tensor, file];
      throw new UserError(`${path} names ${JSON.stringify(file)}, which is not a file inside its folder`);
    }),
  );
}

function filesOf(weightMap: WeightMap): string[] {
  return weightMap.size > 0 ? [...new Set(weightMap.values())] : [SINGLE_FILE];
}

export async function listWeightFiles(folder: string): Promise<string[]> {
  return filesOf(await readWeightMap(folder));
}

/** Opens no weights if there is an index. */
export async function listTensorNames(folder: string): Promise<string[]> {
  const weightMap = await readWeightMap(folder);
  if (weightMap.size > 0) return [...weightMap.keys()];
  const checkpoint = await openCheckpoint(folder);
  checkpoint.close();
  return checkpoint.list().map((tensor) => tensor.name);
}

/** Reads only the headers. */
export async function openCheckpoint(folder: string): Promise<Checkpoint> {
  const weightMap = await readWeightMap(folder);
  const checkpoint = new FolderCheckpoint(new Map());
  try {
    for (const file of filesOf(weightMap)) checkpoint.add(folder, file, weightMap);
  } catch (error) {
    checkpoint.close();
    throw error;
  }
  return checkpoint;
}
