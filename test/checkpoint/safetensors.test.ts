import { mkdirSync, readFileSync, symlinkSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { openCheckpoint } from "../../src/checkpoint/folder.js";
import { MAX_HEADER_BYTES } from "../../src/checkpoint/safetensors.js";
import { FLOAT_TYPES, readFloats, readRectangle } from "../../src/checkpoint/stored-tensor.js";
import { UserError } from "../../src/errors.js";
import { scratchFolders } from "../support/scratch-folders.js";
import { safetensorsBytes } from "../support/stored-tensors.js";

const newFolder = scratchFolders();
const INDEX = "model.safetensors.index.json";

function folderWith(files: Record<string, string | Uint8Array>) {
  const folder = newFolder();
  for (const [name, content] of Object.entries(files)) writeFileSync(join(folder, name), content);
  return folder;
}

function oneTensor(name: string, dtype: string, shape: number[], data: ArrayBufferView) {
  return safetensorsBytes(
    { [name]: { dtype, shape, data_offsets: [0, data.byteLength] } },
    new Uint8Array(data.buffer),
  );
}

const counting = Float32Array.from({ length: 12 }, (_, index) => index);
const matrixFile = oneTensor("a", "F32", [3, 4], counting);
const open = (bytes: string | Uint8Array) => openCheckpoint(folderWith({ "model.safetensors": bytes }));
const indexOf = (weightMap: unknown) => JSON.stringify({ weight_map: weightMap });

describe("values", () => {
  test.each([
    ["F16", Uint16Array.of(0x3c00, 0xc100, 0x7bff, 0x0001, 0xfc00, 0x7e00), [1, -2.5, 65504, 2 ** -24, -Infinity, NaN]],
    ["BF16", Uint16Array.of(0x3f80, 0xc020, 0x4381, 0x7f80), [1, -2.5, 258, Infinity]],
    ["F8_E8M0", Uint8Array.of(127, 120, 255), [1, 2 ** -7, NaN]],
  ] as const)("%s widens exactly", async (dtype, codes, values) => {
    const checkpoint = await open(oneTensor("a", dtype, [codes.length], codes));
    expect([...readFloats(checkpoint.take("a", [dtype]))]).toEqual(values);
    checkpoint.close();
  });

  test.each([
    [0, 4, [4, 5, 6, 7, 8, 9, 10, 11]],
    [1, 3, [5, 6, 9, 10]],
  ])("columns %i to %i of the last rows are read alone", async (start, end, values) => {
    const checkpoint = await open(matrixFile);
    const scratch = new Float32Array(10).fill(-1);
    const tensor = checkpoint.take("a", FLOAT_TYPES, [3, 4]);
    await readRectangle(tensor, { start: 1, end: 3 }, { start, end }, new Uint8Array(scratch.buffer));
    expect([...scratch]).toEqual([...values, ...Array(10 - values.length).fill(-1)]);
    checkpoint.close();
  });
});

describe("a damaged file is refused by name", () => {
  const hugeHeader = Buffer.from(BigUint64Array.of(BigInt(MAX_HEADER_BYTES + 1)).buffer);
  test.each([
    ["empty", "", /is cut off/],
    ["cut in the header", matrixFile.subarray(0, 20), /is cut off inside its header/],
    ["cut in the data", matrixFile.subarray(0, -1), /is cut off: .* a ends at byte/],
    ["a header past the limit", hugeHeader, /above the limit of 100000000/],
    ["a Git LFS pointer", "version https://git-lfs.github.com/spec/v1\n", /git lfs pull/],
    ["a header that is a list", safetensorsBytes([]), /not a JSON object/],
    ["a negative size", oneTensor("a", "F32", [-3, -4], counting), /a lacks a valid/],
    ["a shape that does not fit", oneTensor("a", "F32", [3, 5], counting), /a takes 48 bytes/],
  ])("%s", async (_, bytes, message) => {
    const opening = open(bytes);
    await expect(opening).rejects.toThrow(message);
    await expect(opening).rejects.toThrow(/model\.safetensors/);
    await expect(opening).rejects.toBeInstanceOf(UserError);
  });

  test("cut while it is open", async () => {
    const folder = folderWith({ "model.safetensors": matrixFile });
    const checkpoint = await openCheckpoint(folder);
    truncateSync(join(folder, "model.safetensors"), matrixFile.length - 4);
    const reading = readRectangle(
      checkpoint.take("a", FLOAT_TYPES),
      { start: 0, end: 3 },
      { start: 0, end: 4 },
      new Uint8Array(48),
    );
    await expect(reading).rejects.toThrow(/is cut off/);
    checkpoint.close();
  });

  test("any damage gives a UserError, or a tensor that lies inside the file", async () => {
    const position = fc.nat(matrixFile.length - 1);
    const changedBytes = fc.array(fc.tuple(position, fc.nat(255)), { minLength: 1, maxLength: 3 }).map((changes) => {
      const bytes = Buffer.from(matrixFile);
      for (const [index, value] of changes) bytes[index] = value;
      return bytes;
    });
    const sizes = fc.array(fc.oneof(fc.nat(50), fc.maxSafeInteger(), fc.double()), { maxLength: 3 });
    const changedField = fc
      .tuple(fc.constantFrom("dtype", "shape", "data_offsets"), fc.oneof(fc.jsonValue(), sizes))
      .map(([key, value]) => ({ dtype: "F32", shape: [3, 4], data_offsets: [0, 48], [key]: value }))
      .map((a) => safetensorsBytes({ a }, new Uint8Array(48)));
    const cut = position.map((length) => matrixFile.subarray(0, length));
    const folder = newFolder();
    const property = fc.asyncProperty(fc.oneof(changedBytes, changedField, cut, fc.uint8Array()), async (bytes) => {
      writeFileSync(join(folder, "model.safetensors"), bytes);
      const checkpoint = await openCheckpoint(folder).catch((error) => void expect(error).toBeInstanceOf(UserError));
      if (!checkpoint) return;
      let end = 0;
      try {
        end = checkpoint.take("a", ["F32"], [3, 4]).position + 48;
      } catch (error) {
        expect(error).toBeInstanceOf(UserError);
      }
      checkpoint.close();
      expect(end).toBeLessThanOrEqual(bytes.length);
    });
    await fc.assert(property, { seed: 1, numRuns: 1000 });
  });
});

describe("an index", () => {
  test("opens only the files that it names, through the hub cache's links", async () => {
    const root = folderWith({ blob: matrixFile });
    const snapshot = join(root, "snapshot");
    mkdirSync(snapshot);
    symlinkSync("../blob", join(snapshot, "part-1.safetensors"));
    writeFileSync(join(snapshot, "consolidated.safetensors"), "not to be read");
    writeFileSync(join(snapshot, INDEX), `\uFEFF${indexOf({ a: "part-1.safetensors" })}\r\n`);
    const checkpoint = await openCheckpoint(snapshot);
    expect(readFloats(checkpoint.take("a", FLOAT_TYPES))).toEqual(counting);
    checkpoint.close();
  });

  test("settles which copy of a repeated tensor counts", async () => {
    const stale = oneTensor("a", "F32", [1], Float32Array.of(7));
    const files = { [INDEX]: indexOf({ b: "1", a: "2", c: "3" }), 1: stale, 2: matrixFile, 3: stale };
    const checkpoint = await openCheckpoint(folderWith(files));
    expect(readFloats(checkpoint.take("a", FLOAT_TYPES))).toEqual(counting);
    checkpoint.close();
  });

  test("cannot name a file outside its folder", async () => {
    const root = folderWith({ "outside.safetensors": matrixFile });
    const folder = join(root, "model");
    mkdirSync(folder);
    expect(readFileSync(join(folder, "../outside.safetensors"))).toEqual(matrixFile);
    for (const file of [
      "../outside.safetensors",
      "x/../../outside.safetensors",
      join(root, "outside.safetensors"),
      7,
    ]) {
      writeFileSync(join(folder, INDEX), indexOf({ a: file }));
      await expect(openCheckpoint(folder)).rejects.toThrow(/which is not a file inside its folder/);
    }
  });

  test.each([
    [{ [INDEX]: indexOf({ a: "gone.safetensors" }) }, /Cannot open .*gone\.safetensors/],
    [{ [INDEX]: indexOf({ a: "." }) }, /is not a regular file/],
    [{ [INDEX]: "{}" }, /has no weight_map/],
    [{ [INDEX]: indexOf({ b: "1", c: "2" }), 1: matrixFile, 2: matrixFile }, /Tensor a is in both/],
    [{ "pytorch_model.bin": "" }, /weights must be in safetensors files/],
  ])("reports fault %#", async (files, message) => {
    await expect(openCheckpoint(folderWith(files))).rejects.toThrow(message);
  });
});
