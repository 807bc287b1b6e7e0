import type { DeviceOptions, DeviceTraits } from "../../program/addon.js";
import type { LinearCase } from "../kernels/linear-case.js";

/** How each format multiplies in FP8. Dense and sparse FP8 are given their input quantised, as a library's GEMM is. */
export const FORMATS = {
  bf16: { weights: "bf16" },
  fp8: { weights: "row", quantize: "static", input: "f8" },
  sparse: { weights: "sparse", quantize: "static", input: "f8" },
  fp4: { weights: "fp4", quantize: "token" },
} as const satisfies Record<string, Partial<LinearCase>>;

export type Format = keyof typeof FORMATS;

/** `batch` products of an m × k input and an n × k weight, each with operands of its own. */
interface Shape {
  family: "square" | "batched" | "model";
  label: string;
  batch: number;
  m: number;
  n: number;
  k: number;
}

export interface GemmCase extends Shape {
  name: string;
  format: Format;
  linear: LinearCase;
}

interface Sweep {
  sizes: number[];
  batches: [batch: number, size: number][];
  /** A layer's linears: QKV, output, gate with up, and down. */
  weights: [n: number, k: number][];
  rows: number[];
}

// biome-ignore format: a table
const SWEEPS: Record<DeviceOptions["kind"], Sweep> = {
  cuda: {
    sizes: [128, 256, 512, 1024, 2048, 4096, 8192, 16_384, 32_768],
    batches: [[64, 512], [16, 2048], [8, 4096]],
    // Llama-3.1-8B
    weights: [[6144, 4096], [4096, 4096], [28_672, 4096], [4096, 14_336]],
    rows: [1, 64, 4096],
  },
  cpu: {
    sizes: [128, 256, 512, 1024, 2048],
    batches: [[16, 128], [4, 512]],
    // Qwen3-0.6B
    weights: [[4096, 1024], [1024, 2048], [6144, 1024], [1024, 3072]],
    rows: [1, 16, 512],
  },
};

function square(size: number): Omit<Shape, "family" | "label"> {
  return { batch: 1, m: size, n: size, k: size };
}

/** As in a server, an input is multiplied in FP8 only where the device gains by that. */
export function listCases(kind: DeviceOptions["kind"], traits: DeviceTraits, sizes = SWEEPS[kind].sizes): GemmCase[] {
  const { batches, weights, rows } = SWEEPS[kind];
  const shapes: Shape[] = [
    ...sizes.map((size): Shape => ({ ...square(size), family: "square", label: `${size}` })),
    ...batches.map(
      ([batch, size]): Shape => ({ ...square(size), family: "batched", label: `${batch}x${size}`, batch }),
    ),
    ...rows.flatMap((m) =>
      weights.map(([n, k]): Shape => ({ family: "model", label: `${m}x${n}x${k}`, batch: 1, m, n, k })),
    ),
  ];
  return shapes.flatMap((shape) =>
    (Object.keys(FORMATS) as Format[]).map((format) => {
      const { family, label, m, n, k } = shape;
      const quantizes = traits.fp8Activations && m > traits.wideActivationRows;
      const linear = { rows: m, n, k, ...(quantizes ? FORMATS[format] : { weights: FORMATS[format].weights }) };
      return { ...shape, name: `${family} ${label} ${format}`, format, linear };
    }),
  );
}
