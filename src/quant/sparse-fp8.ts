import type { Checkpoint } from "../checkpoint/checkpoint.js";
import { computedTensor } from "../checkpoint/computed-tensor.js";
import type { Config } from "../checkpoint/config.js";
import type { Range } from "../checkpoint/range.js";
import { FLOAT_TYPES, readFloats, readWholeRows, STORED_BYTES } from "../checkpoint/stored-tensor.js";
import { UserError } from "../errors.js";
import { ROW_GROUP } from "../program/ops.js";
import type { Encoding } from "./format.js";
import { DUMMY_CODES, type Fp8Storage, fp8Encoding, readFp8Scales, suggestFp8Scales } from "./fp8.js";
import type { LinearShape, Plane, StoredLinear } from "./stored-linear.js";

/** The columns that one byte of a bitmask stands for, lowest bit first. */
const MASK_COLUMNS = 8;
const TWO_OF_FOUR = [0b0011, 0b0101, 0b0110, 0b1001, 0b1010, 0b1100];
const DUMMY_MASKS = TWO_OF_FOUR.flatMap((high) => TWO_OF_FOUR.map((low) => (high << 4) | low));

/** An entry is a module's name, a class's name, or `re:` and a pattern for the start of a name. */
function readModuleList(config: Config, key: string, fallback: string[]): (module: string) => boolean {
  const tests = (config.has(key) ? config.list(key).map(String) : fallback).map((entry) => {
    if (!entry.startsWith("re:")) return (module: string) => entry === "Linear" || entry === module;
    try {
      const pattern = new RegExp(`^(?:${entry.slice(3)})`);
      return (module: string) => pattern.test(module);
    } catch {
      throw config.error(key, `holds ${JSON.stringify(entry)}, which is not a valid pattern`);
    }
  });
  return (module) => tests.some((test) => test(module));
}

/** `compressed` holds the two values that each four columns keep, and `bitmask` says which those are. */
function readBitmasked(checkpoint: Checkpoint, module: string, { rows, columns }: LinearShape): StoredLinear {
  if (columns % MASK_COLUMNS !== 0) {
    throw new UserError(`${module} has ${columns} columns, but a 2:4 bitmask needs a multiple of ${MASK_COLUMNS}`);
  }
  const weight = checkpoint.take(`${module}.compressed`, ["F8_E4M3", ...FLOAT_TYPES], [rows, columns / 2]);
  const tensor = checkpoint.take(`${module}.bitmask`, ["U8"], [rows, columns / MASK_COLUMNS]);
  const shapeName = `${module}.shape`;
  const stated = checkpoint.has(shapeName) ? readFloats(checkpoint.take(shapeName, ["I64"])) : [rows, columns];
  if (String(stated) !== String([rows, columns])) {
    throw new UserError(
      `Tensor ${shapeName} says [${stated.join(", ")}], but config.json calls for [${rows}, ${columns}]`,
    );
  }
  return { rows, columns, weight, compression: "sparseF8", companion: { tensor, span: MASK_COLUMNS } };
}

/** For each half of a mask's byte, the places of its two bits, or nothing if it has not two. */
const PLACES = Array.from({ length: 16 }, (_, bits) =>
  TWO_OF_FOUR.includes(bits) ? [0, 1, 2, 3].filter((place) => (bits >> place) & 1) : undefined,
);

/** The same values with their zeros, put in as they are read. */
export function withoutBitmask({ rows, columns, weight, companion }: StoredLinear): StoredLinear {
  const Codes = { 1: Uint8Array, 2: Uint16Array, 4: Uint32Array }[STORED_BYTES[weight.dtype] as 1 | 2 | 4];
  const scatter = (range: Range): ArrayBufferView => {
    const mask = readWholeRows((companion as Plane).tensor, range);
    const kept = new Codes(readWholeRows(weight, range).buffer as ArrayBuffer);
    const codes = new Codes(2 * kept.length);
    for (let quad = 0; quad < 2 * mask.length; quad++) {
      const places = PLACES[(mask[quad >> 1] >> (4 * (quad & 1))) & 15];
      if (!places) throw notTwoOfFour(weight.name);
      codes[4 * quad + places[0]] = kept[2 * quad];
      codes[4 * quad + places[1]] = kept[2 * quad + 1];
    }
    return codes;
  };
  return { rows, columns, weight: computedTensor(weight.name, weight.dtype, [rows, columns], scatter) };
}

function fitsSparseKernels({ scales, compression }: Pick<StoredLinear, "scales" | "compression">): boolean {
  return scales?.tile.columns === Infinity && !compression;
}

export function declaresTwoOfFour(sparsity: Config): boolean {
  const bitmasks = sparsity.choice("format", ["dense", "sparse-24-bitmask"], "dense") !== "dense";
  return bitmasks || sparsity.is("sparsity_structure", "2:4");
}

/** compressed-tensors' 2:4 sparsity: with bitmasks, or as dense tensors that `sparsity_config` names. */
export function sparseFp8(sparsity: Config, storage: Fp8Storage): Encoding {
  const dense = fp8Encoding(storage);
  const [targeted, ignored] = [readModuleList(sparsity, "targets", ["Linear"]), readModuleList(sparsity, "ignore", [])];
  return {
    description: `2:4 sparse ${dense.description}`,
    read(checkpoint, module, shape): StoredLinear | undefined {
      if (checkpoint.has(`${module}.compressed`)) {
        const source = readBitmasked(checkpoint, module, shape);
        if (source.weight.dtype !== "F8_E4M3") return source;
        const scaling = readFp8Scales(checkpoint, storage, module, source);
        return { ...(fitsSparseKernels(scaling) ? source : withoutBitmask(source)), ...scaling };
      }
      const source = dense.read(checkpoint, module, shape);
      // Dense tensors that the sparse kernels cannot take run as they are.
      const fits = source && fitsSparseKernels(source) && !shape.transposed && shape.columns % ROW_GROUP === 0;
      return fits && targeted(module) && !ignored(module) ? { ...source, compression: "sparseF8" } : source;
    },
    suggest(checkpoint, module, { rows, columns }): void {
      const masks = { shape: [rows, columns / MASK_COLUMNS], choices: DUMMY_MASKS };
      checkpoint.suggest(`${module}.compressed`, { ...DUMMY_CODES, shape: [rows, columns / 2] });
      checkpoint.suggest(`${module}.bitmask`, { dtype: "U8", ...masks });
      suggestFp8Scales(checkpoint, storage, module, { rows, columns }, columns / 2);
    },
  };
}

export function notTwoOfFour(name: string): UserError {
  return new UserError(`Tensor ${name} is declared 2:4 sparse, but does not keep two of every four columns`);
}
