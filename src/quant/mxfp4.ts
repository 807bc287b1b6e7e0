import { computedTensor } from "../checkpoint/computed-tensor.js";
import { type Range, span } from "../checkpoint/range.js";
import { readWholeRows, type StoredTensor } from "../checkpoint/stored-tensor.js";
import type { Encoding } from "./format.js";
import { DUMMY_FP4_DEVIATION, fp4Linear, suggestFp4Codes, takeFp4Codes } from "./fp4.js";
import { badScale, TILES } from "./scales.js";
import type { StoredLinear } from "./stored-linear.js";

export const MXFP4_GROUP_COLUMNS = 32;
const EXPONENT_BIAS = 127;
const NAN_EXPONENT = 255;

/** A row's largest scale becomes 2^8. These are the E4M3 codes of that and of each half of it, twice over. */
const LARGEST_POWER = 8;
const CODE_PAIRS = new Uint16Array(256).map((_, halvings) => {
  const code = halvings < 15 ? (15 - halvings) << 3 : 4 >> Math.min(halvings - 15, 3);
  return code * 0x101;
});

function largestOfEachRow(exponents: StoredTensor): Uint8Array {
  const [rows, groups] = exponents.shape;
  const bytes = readWholeRows(exponents, span(0, rows));
  return new Uint8Array(rows).map((_, row) => {
    let largest = 0;
    for (let at = row * groups; at < (row + 1) * groups; at++) largest = Math.max(largest, bytes[at]);
    if (largest === NAN_EXPONENT) throw badScale(exponents.name);
    return largest;
  });
}

/** NVFP4's form, so that one set of kernels serves both. It is exact down to 2^-17 of a row's largest scale. */
function asNvfp4(weight: StoredTensor, exponents: StoredTensor): StoredLinear {
  const [rows, groups] = exponents.shape;
  const largest = largestOfEachRow(exponents);
  const codesOf = (range: Range): Uint16Array => {
    const bytes = readWholeRows(exponents, range);
    const pairs = new Uint16Array(bytes.length);
    for (let row = range.start, at = 0; row < range.end; row++) {
      for (let group = 0; group < groups; group++, at++) pairs[at] = CODE_PAIRS[largest[row] - bytes[at]];
    }
    return pairs;
  };
  const values = Float32Array.from(largest, (exponent) => 2 ** (exponent - EXPONENT_BIAS - LARGEST_POWER));
  const groupScales = computedTensor(exponents.name, "F8_E4M3", [rows, 2 * groups], codesOf);
  return fp4Linear(weight, groupScales, { tile: TILES.channel, values });
}

/** FP4 codes, and a power of two for each 32 of them. */
export const MXFP4: Encoding = {
  description: "MXFP4",
  read(checkpoint, module, shape): StoredLinear | undefined {
    if (!checkpoint.has(`${module}.weight_packed`) || checkpoint.has(`${module}.weight_global_scale`)) return undefined;
    const weight = takeFp4Codes(checkpoint, `${module}.weight_packed`, shape, MXFP4_GROUP_COLUMNS);
    const grid = [shape.rows, shape.columns / MXFP4_GROUP_COLUMNS];
    return asNvfp4(weight, checkpoint.take(`${module}.weight_scale`, ["U8", "F8_E8M0"], grid));
  },
  suggest(checkpoint, module, shape): void {
    const exponent = EXPONENT_BIAS - Math.round(Math.log2(DUMMY_FP4_DEVIATION * Math.sqrt(shape.columns)));
    const grid = [shape.rows, shape.columns / MXFP4_GROUP_COLUMNS];
    suggestFp4Codes(checkpoint, `${module}.weight_packed`, shape);
    checkpoint.suggest(`${module}.weight_scale`, { dtype: "U8", shape: grid, choices: [exponent - 1, exponent] });
  },
};
