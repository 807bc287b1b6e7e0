import { existsSync } from "node:fs";
import { isAbsolute, join } from "node:path";
import { UserError } from "../errors.js";
import { Checkpoint } from "./checkpoint.js";
import { isJsonObject, readJson } from "./json.js";
import { SafetensorsFile } from "./safetensors.js";

const SINGLE_FILE = "model.safetensors";
const INDEX_FILE = "model.safetensors.index.json";

class FolderCheckpoint extends Checkpoint {
  private readonly files: SafetensorsFile[] = [];

  add(path: string): void {
    const file = new SafetensorsFile(path);
    this.files.push(file);
    for (const tensor of file.listTensors()) {
      if (this.has(tensor.name)) throw new UserError(`Tensor ${tensor.name} is in both ${path} and an earlier file`);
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

async function listWeightFiles(folder: string): Promise<string[]> {
  const index = join(folder, INDEX_FILE);
  if (!existsSync(index)) {
    if (existsSync(join(folder, SINGLE_FILE))) return [SINGLE_FILE];
    throw new UserError(`${folder} has neither ${SINGLE_FILE} nor ${INDEX_FILE}; weights must be in safetensors files`);
  }
  const { weight_map: weightMap } = await readJson(index);
  if (!isJsonObject(weightMap)) throw new UserError(`${index} has no weight_map`);
  return [...new Set(Object.values(weightMap))].map((file) => {
    if (staysInside(file)) return file;
    throw new UserError(`${index} names ${JSON.stringify(file)}, which is not a file inside its folder`);
  });
}

/** Reads only the headers. */
export async function openCheckpoint(folder: string): Promise<Checkpoint> {
  const checkpoint = new FolderCheckpoint(new Map());
  try {
    for (const file of await listWeightFiles(folder)) checkpoint.add(join(folder, file));
  } catch (error) {
    checkpoint.close();
    throw error;
  }
  return checkpoint;
}
