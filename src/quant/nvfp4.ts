import { FLOAT_TYPES } from "../checkpoint/stored-tensor.js";
import { FP4_GROUP_COLUMNS } from "../program/ops.js";
import type { Encoding } from "./format.js";
import { DUMMY_FP4_DEVIATION, fp4Linear, suggestFp4Codes, takeFp4Codes } from "./fp4.js";
import { readScalarScale, tensorScale } from "./scales.js";
import type { LinearShape, StoredLinear } from "./stored-linear.js";

const DUMMY_GROUP_SCALE = 256;

interface Names {
  codes: string;
  globalScale: string;
  /** Whether weights are divided by the global scale, rather than multiplied. */
  divides: boolean;
  inputScale: string;
}

function gridOf({ rows, columns }: LinearShape): number[] {
  return [rows, columns / FP4_GROUP_COLUMNS];
}

/** FP4 codes, an E4M3 scale for each 16 of them, and an FP32 scale for the tensor. */
function nvfp4(names: Names): Encoding {
  const multiplier = (scale: number): number => (names.divides ? 1 / scale : scale);
  return {
    description: "NVFP4",
    read(checkpoint, module, shape): StoredLinear | undefined {
      const packed = checkpoint.peek(`${module}.${names.codes}`)?.dtype === "U8";
      if (!packed || checkpoint.peek(`${module}.weight_scale`)?.dtype === "U8") return undefined;
      const weight = takeFp4Codes(checkpoint, `${module}.${names.codes}`, shape, FP4_GROUP_COLUMNS);
      const groupScales = checkpoint.take(`${module}.weight_scale`, ["F8_E4M3"], gridOf(shape));
      // This scale is for FP4 activations, and activations stay wider.
      const inputScale = `${module}.${names.inputScale}`;
      if (checkpoint.has(inputScale)) checkpoint.take(inputScale, FLOAT_TYPES);
      const globalScale = readScalarScale(checkpoint, `${module}.${names.globalScale}`);
      return fp4Linear(weight, groupScales, tensorScale(multiplier(globalScale)));
    },
    suggest(checkpoint, module, shape): void {
      const groups = { shape: gridOf(shape), mean: DUMMY_GROUP_SCALE, deviation: 32 };
      const mean = multiplier(1 / (DUMMY_FP4_DEVIATION * DUMMY_GROUP_SCALE * Math.sqrt(shape.columns)));
      suggestFp4Codes(checkpoint, `${module}.${names.codes}`, shape);
      checkpoint.suggest(`${module}.weight_scale`, { dtype: "F8_E4M3", ...groups });
      checkpoint.suggest(`${module}.${names.globalScale}`, { dtype: "F32", shape: [], mean, deviation: mean / 10 });
    },
  };
}

export const MODELOPT_NVFP4 = nvfp4({
  codes: "weight",
  globalScale: "weight_scale_2",
  divides: false,
  inputScale: "input_scale",
});

export const COMPRESSED_NVFP4 = nvfp4({
  codes: "weight_packed",
  globalScale: "weight_global_scale",
  divides: true,
  inputScale: "input_global_scale",
});
