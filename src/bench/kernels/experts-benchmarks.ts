import type { DeviceOptions, DeviceTraits } from "../../program/addon.js";
import { matrixBytes } from "../../program/tensors.js";
import { type Benchmark, copies, stepOfRows, type Workload } from "./benchmarks.js";
import { type ExpertsCase, expertsData, logitOf, membersOf, placeExperts, placeStacks } from "./experts-case.js";
import { tensorCoreGain } from "./linear-case.js";
import type { Testbed } from "./testbed.js";

type Layer = Pick<ExpertsCase, "experts" | "chosen" | "hidden" | "width">;

// biome-ignore format: a table
const LAYERS: Record<DeviceOptions["kind"], [Layer, rowCounts: number[]][]> = {
  cuda: [
    // Qwen3-30B-A3B, Qwen3-Next, DeepSeek-V2-Lite and Kimi-Linear.
    [{ experts: 128, chosen: 8, hidden: 2048, width: 768 }, [1, 4, 16, 64, 256, 1024, 4096, 8192]],
    [{ experts: 512, chosen: 10, hidden: 2048, width: 512 }, [1, 256, 4096]],
    [{ experts: 64, chosen: 6, hidden: 2048, width: 1408 }, [1, 256, 4096]],
    [{ experts: 256, chosen: 8, hidden: 2304, width: 1024 }, [1, 256, 4096]],
    // DeepSeek-V3's experts, as DeepGEMM times them: 16 with 32 rows each, and 8 with 4,096.
    [{ experts: 16, chosen: 8, hidden: 7168, width: 2048 }, [1, 64]],
    [{ experts: 8, chosen: 8, hidden: 7168, width: 2048 }, [4096]],
  ],
  cpu: [[{ experts: 32, chosen: 8, hidden: 2048, width: 768 }, [1, 16, 512]]],
};

function countExpertsHit(spec: ExpertsCase): number {
  const hit = Array.from({ length: spec.rows }, (_, row) =>
    Array.from({ length: spec.experts }, (_, expert) => expert)
      .sort((a, b) => logitOf(spec, row, b) - logitOf(spec, row, a))
      .slice(0, spec.chosen),
  );
  return new Set(hit.flat()).size;
}

/** The time is the whole op's, from routing to the sum. The bytes are the weights of the experts that are hit. */
function expertsBenchmark(spec: ExpertsCase): Benchmark {
  const { rows, experts, chosen, hidden, width } = spec;
  const place = (bed: Testbed): Workload => {
    const data = expertsData(spec);
    const op = placeExperts(bed, spec, data);
    const bytes =
      ((matrixBytes(op.gateUp.weight) + matrixBytes(op.down.weight)) / membersOf(spec)) * countExpertsHit(spec);
    return {
      ops: copies(bytes, () => ({ ...op, ...placeStacks(bed, data) })),
      ...stepOfRows(rows),
      bytes,
      flops: 6 * rows * chosen * hidden * width,
      gain: tensorCoreGain(data.gateUp.spec, bed.device.traits()),
    };
  };
  return { name: `experts ${chosen}/${experts} ${width}x${hidden} ${spec.weights} rows=${rows}`, place };
}

export function expertsBenchmarks(kind: DeviceOptions["kind"], traits: DeviceTraits): Benchmark[] {
  const rule = { scores: "softmax", normalize: true, scale: 1, residual: true } as const;
  return LAYERS[kind].flatMap(([layer, rowCounts]) =>
    (["block", "bf16", "fp4", "sparse"] as const).flatMap((weights) =>
      rowCounts.map((rows) => {
        const quantize = weights !== "bf16" && traits.fp8Activations && rows > traits.wideActivationRows;
        return expertsBenchmark({ rows, ...layer, ...rule, weights, quantize });
      }),
    ),
  );
}
