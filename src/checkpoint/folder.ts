import { existsSync } from "node:fs";
import { isAbsolute, join } from "node:path";
import { UserError } from "../errors.js";
import { Checkpoint } from "./checkpoint.js";
import { isJsonObject, type JsonObject, readOptionalJson } from "./json.js";
import { SafetensorsFile } from "./safetensors.js";

export const SINGLE_FILE = "model.safetensors";
export const INDEX_FILE = "model.safetensors.index.json";
/** Where NVIDIA's Model Optimizer declares a format. */
export const QUANTIZATION_FILE = "hf_quant_config.json";

interface Index {
  files: string[];
  /** By the tensor's name. A single file needs none. */
  fileOf?: JsonObject;
}

class FolderCheckpoint extends Checkpoint {
  private readonly files: SafetensorsFile[] = [];

  /** Where files repeat a tensor, the index says which one counts. */
  add(folder: string, name: string, { fileOf = {} }: Index): void {
    const file = new SafetensorsFile(join(folder, name));
    this.files.push(file);
    for (const tensor of file.listTensors()) {
      if (Object.hasOwn(fileOf, tensor.name) && fileOf[tensor.name] !== name) continue;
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

async function readIndex(folder: string): Promise<Index> {
  const path = join(folder, INDEX_FILE);
  const index = await readOptionalJson(path);
  if (!index) {
    if (existsSync(join(folder, SINGLE_FILE))) return { files: [SINGLE_FILE] };
    throw new UserError(`${folder} has neither ${SINGLE_FILE} nor ${INDEX_FILE}; weights must be in safetensors files`);
  }
  const { weight_map: fileOf } = index;
  if (!isJsonObject(fileOf)) throw new UserError(`${path} has no weight_map`);
  const files = [...new Set(Object.keys(fileOf).map((tensor) => fileOf[tensor]))].map((file) => {
    if (staysInside(file)) return file;
    throw new UserError(`${path} names ${JSON.stringify(file)}, which is not a file inside its folder`);
  });
  return files.length > 0 ? { files, fileOf } : { files: [SINGLE_FILE] };
}

export async function listWeightFiles(folder: string): Promise<string[]> {
  return (await readIndex(folder)).files;
}

/** Opens no weights if there is an index. */
export async function listTensorNames(folder: string): Promise<string[]> {
  const { fileOf } = await readIndex(folder);
  if (fileOf) return Object.keys(fileOf);
  const checkpoint = await openCheckpoint(folder);
  checkpoint.close();
  return checkpoint.list().map((tensor) => tensor.name);
}

/** Reads only the headers. */
export async function openCheckpoint(folder: string): Promise<Checkpoint> {
  const index = await readIndex(folder);
  const checkpoint = new FolderCheckpoint(new Map());
  try {
    for (const file of index.files) checkpoint.add(folder, file, index);
  } catch (error) {
    checkpoint.close();
    throw error;
  }
  return checkpoint;
}
