import { closeSync, constants, fstatSync, openSync, read, readSync } from "node:fs";
import { promisify } from "node:util";
import { UserError } from "../errors.js";
import { isJsonObject, type JsonObject } from "./json.js";
import { type ByteSource, elementCount, STORED_BYTES, type StoredTensor, type StoredType } from "./stored-tensor.js";

/** The format's own limit. The largest real headers are a few megabytes. */
export const MAX_HEADER_BYTES = 100_000_000;
export const LENGTH_BYTES = 8;

/** Less takes no longer to read than to hand to the thread pool. */
const SMALLEST_THREADED_BYTES = 2 ** 17;

const readAsync = promisify(read);

function isSizeList(value: unknown): value is number[] {
  return Array.isArray(value) && value.every((size) => Number.isSafeInteger(size) && size >= 0);
}

/** One open .safetensors file: a 64-bit length, a JSON header of that length, then the tensors' bytes. */
export class SafetensorsFile implements ByteSource {
  private readonly descriptor: number;

  constructor(readonly path: string) {
    try {
      // A named pipe would otherwise block here for ever.
      this.descriptor = openSync(path, constants.O_RDONLY | constants.O_NONBLOCK);
    } catch (cause) {
      throw new UserError(`Cannot open ${path}: ${(cause as Error).message}`, { cause });
    }
  }

  /** Every tensor is checked to lie inside the file. Types that Octavo cannot read are listed too. */
  listTensors(): StoredTensor<string>[] {
    const stats = fstatSync(this.descriptor);
    if (!stats.isFile()) throw this.error("is not a regular file");
    const { header, dataStart } = this.readHeader(stats.size);
    return Object.keys(header)
      .filter((name) => name !== "__metadata__")
      .map((name) => this.describe(name, header[name], dataStart, stats.size));
  }

  async read(position: number, scratch: Uint8Array): Promise<Uint8Array> {
    const { bytesRead } =
      scratch.length < SMALLEST_THREADED_BYTES
        ? { bytesRead: 0 }
        : await readAsync(this.descriptor, scratch, 0, scratch.length, position);
    this.readSync(position + bytesRead, scratch.subarray(bytesRead));
    return scratch;
  }

  readSync(position: number, target: Uint8Array): void {
    for (let done = 0; done < target.length; ) {
      const count = readSync(this.descriptor, target, done, target.length - done, position + done);
      if (count === 0) throw this.error(`is cut off: it ends before byte ${position + target.length}`);
      done += count;
    }
  }

  close(): void {
    closeSync(this.descriptor);
  }

  private readHeader(fileBytes: number): { header: JsonObject; dataStart: number } {
    const prefix = Buffer.alloc(LENGTH_BYTES);
    this.readSync(0, prefix);
    if (prefix.toString() === "version ") throw this.error("is a Git LFS pointer: run `git lfs pull` in its folder");
    const length = Number(prefix.readBigUInt64LE());
    if (length > MAX_HEADER_BYTES) {
      throw this.error(`claims a header of ${length} bytes, above the limit of ${MAX_HEADER_BYTES}`);
    }
    if (LENGTH_BYTES + length > fileBytes) throw this.error("is cut off inside its header");
    const text = Buffer.alloc(length);
    this.readSync(LENGTH_BYTES, text);
    let header: unknown;
    try {
      header = JSON.parse(text.toString());
    } catch (cause) {
      throw this.error(`has a damaged header: ${(cause as Error).message}`);
    }
    if (!isJsonObject(header)) throw this.error("has a damaged header: it is not a JSON object");
    return { header, dataStart: LENGTH_BYTES + length };
  }

  private describe(name: string, entry: unknown, dataStart: number, fileBytes: number): StoredTensor<string> {
    const { dtype, shape, data_offsets: offsets } = isJsonObject(entry) ? entry : ({} as Record<string, unknown>);
    if (typeof dtype !== "string" || !isSizeList(shape) || !isSizeList(offsets) || offsets.length !== 2) {
      throw this.error(`has a damaged header: ${name} lacks a valid dtype, shape or data_offsets`);
    }
    const [start, end] = offsets;
    if (Object.hasOwn(STORED_BYTES, dtype) && end - start !== elementCount(shape) * STORED_BYTES[dtype as StoredType]) {
      throw this.error(
        `has a damaged header: ${name} takes ${end - start} bytes, which does not fit ${dtype} [${shape}]`,
      );
    }
    if (dataStart + end > fileBytes) {
      throw this.error(`is cut off: it has ${fileBytes} bytes, but ${name} ends at byte ${dataStart + end}`);
    }
    return { name, dtype, shape, source: this, position: dataStart + start, bytes: end - start };
  }

  private error(problem: string): UserError {
    return new UserError(`${this.path} ${problem}`);
  }
}
