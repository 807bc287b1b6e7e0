import { type FileHandle, open, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { INDEX_FILE, SINGLE_FILE } from "./folder.js";
import { LENGTH_BYTES } from "./safetensors.js";
import { elementCount } from "./stored-tensor.js";

export interface PlannedTensor {
  name: string;
  dtype: string;
  shape: readonly number[];
  bytes: number;
}

/** A file grows beyond this only to hold one larger tensor. */
const FILE_BYTES = 5e9;

function dealIntoFiles(tensors: readonly PlannedTensor[], most: number): PlannedTensor[][] {
  const files: PlannedTensor[][] = [];
  let room = -1;
  for (const tensor of tensors) {
    if (tensor.bytes > room) {
      files.push([]);
      room = most;
    }
    files[files.length - 1].push(tensor);
    room -= tensor.bytes;
  }
  return files;
}

/** The format allows no gaps, so putting the widest types first is what aligns every tensor. */
function layOut(tensors: readonly PlannedTensor[]): { header: Buffer; offsets: Map<string, number> } {
  const width = ({ bytes, shape }: PlannedTensor): number => bytes / elementCount(shape) || 0;
  const offsets = new Map<string, number>();
  let end = 0;
  const entries = tensors
    .toSorted((a, b) => width(b) - width(a))
    .map(({ name, dtype, shape, bytes }) => {
      offsets.set(name, end);
      end += bytes;
      return [name, { dtype, shape, data_offsets: [end - bytes, end] }];
    });
  const text = JSON.stringify({ __metadata__: { format: "pt" }, ...Object.fromEntries(entries) });
  const header = Buffer.alloc(LENGTH_BYTES * (1 + Math.ceil(Buffer.byteLength(text) / LENGTH_BYTES)), " ");
  header.writeBigUInt64LE(BigInt(header.length - LENGTH_BYTES));
  header.write(text, LENGTH_BYTES);
  return { header, offsets };
}

/** Safetensors files whose tensors are all known at the start, and may then be written in any order and in pieces. */
export class CheckpointWriter {
  private readonly files: FileHandle[] = [];
  private readonly places = new Map<string, { file: FileHandle; position: number }>();

  async create(folder: string, tensors: readonly PlannedTensor[], fileBytes = FILE_BYTES): Promise<void> {
    const groups = dealIntoFiles(tensors, fileBytes);
    const number = (count: number): string => String(count).padStart(5, "0");
    const weightMap: [tensor: string, file: string][] = [];
    for (const [index, group] of groups.entries()) {
      const name =
        groups.length > 1 ? `model-${number(index + 1)}-of-${number(groups.length)}.safetensors` : SINGLE_FILE;
      const file = await open(join(folder, name), "wx");
      this.files.push(file);
      const { header, offsets } = layOut(group);
      await file.writeFile(header);
      for (const [tensor, offset] of offsets) {
        this.places.set(tensor, { file, position: header.length + offset });
        weightMap.push([tensor, name]);
      }
    }
    if (groups.length === 1) return;
    const metadata = { total_size: tensors.reduce((sum, tensor) => sum + tensor.bytes, 0) };
    const index = JSON.stringify({ metadata, weight_map: Object.fromEntries(weightMap) }, null, 2);
    await writeFile(join(folder, INDEX_FILE), `${index}\n`, { flush: true });
  }

  /** `offset` is in bytes from the tensor's start. */
  async write(tensor: string, offset: number, data: NodeJS.ArrayBufferView): Promise<void> {
    const place = this.places.get(tensor);
    if (!place) throw new Error(`Tensor ${tensor} was not planned`);
    for (let done = 0; done < data.byteLength; ) {
      const position = place.position + offset + done;
      done += (await place.file.write(data, done, data.byteLength - done, position)).bytesWritten;
    }
  }

  async flush(): Promise<void> {
    await Promise.all(this.files.map((file) => file.sync()));
  }

  async close(): Promise<void> {
    await Promise.all(this.files.splice(0).map((file) => file.close()));
  }
}
