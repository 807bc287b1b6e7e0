import type { DeviceOptions } from "../../program/addon.js";
import { decodeStep } from "../../program/build-step.js";
import { type DType, SCALE_COLUMNS } from "../../program/ops.js";
import { tensorBytes } from "../../program/tensors.js";
import { type Benchmark, fillRandomly, type Workload } from "./benchmarks.js";
import type { Testbed } from "./testbed.js";

const COLUMNS = 4096;
const OPS = { quantize: "quantizeVectors", dequantize: "dequantizeVectors" } as const;
const TYPES = ["bf16", "f16", "f32"] as const;

function vectorBenchmark(way: keyof typeof OPS, dtype: DType, power: number): Benchmark {
  const place = (bed: Testbed): Workload => {
    const rows = 2 ** power / COLUMNS;
    const values = fillRandomly(bed, bed.reserve(dtype, rows, COLUMNS));
    const codes = bed.reserve("f8", rows, COLUMNS);
    const scales = bed.reserve("f32", rows, COLUMNS / SCALE_COLUMNS);
    bed.run([{ op: OPS.quantize, values, codes, scales }]);
    const bytes = tensorBytes(values) + tensorBytes(codes) + tensorBytes(scales);
    return { ops: [{ op: OPS[way], values, codes, scales }], step: decodeStep(1), capturable: false, bytes, flops: 0 };
  };
  return { name: `vector ${way} ${dtype} values=2^${power}`, place };
}

export function vectorBenchmarks(kind: DeviceOptions["kind"]): Benchmark[] {
  const power = kind === "cuda" ? 28 : 24;
  return (["quantize", "dequantize"] as const).flatMap((way) =>
    TYPES.map((dtype) => vectorBenchmark(way, dtype, power)),
  );
}
