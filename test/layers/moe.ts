import { join } from "node:path";
import { expect, test } from "vitest";
import { DummyCheckpoint } from "../../src/checkpoint/dummy.js";
import { openCheckpoint } from "../../src/checkpoint/folder.js";
import { Moe, type MoeSpec } from "../../src/layers/moe.js";
import { rmsNorm } from "../../src/layers/norm.js";
import type { Shard } from "../../src/layers/shard.js";
import { quantizeTiles, TEST_FORMATS, type TestFormat } from "../support/checkpoint-formats.js";
import { seededRandom } from "../support/checkpoints.js";
import { referenceRouting, sigmoid } from "../support/reference-routing.js";
import { scratchFolders } from "../support/scratch-folders.js";
import { roundTo, type TestTensor, writeSafetensors } from "../support/stored-tensors.js";
import { type DeviceChoice, type LayerRun, runLayer, sumOfRanks } from "./layer-rig.js";

interface MoeCase extends Partial<Omit<MoeSpec, "name" | "norm">> {
  format: TestFormat;
  sharedFormat?: TestFormat;
  downFormat?: TestFormat;
  naming?: "numbered" | "stacked";
  quantize?: boolean;
}

const EPSILON = 1e-5;
const DEFAULTS = {
  hidden: 128,
  width: 128,
  routing: { experts: 6, chosen: 2, scores: "softmax", normalize: true, scale: 1 },
} as const;
const GROUPED = {
  routing: {
    experts: 8,
    chosen: 3,
    scores: "sigmoid",
    normalize: true,
    scale: 2.5,
    groups: { count: 4, kept: 2, rankBy: "bestTwo" },
  },
  correctionBias: true,
} as const;
const PLAIN_SHARED = { module: "shared_experts", width: 128 };
const GATED_SHARED = { module: "shared_expert", width: 128, gate: "shared_expert_gate" };

const CASES: Record<string, MoeCase> = {
  "a shared expert like the others": { format: "block", ...GROUPED, shared: PLAIN_SHARED },
  "widths that are not whole blocks": {
    format: "block16",
    hidden: 200,
    width: 328,
    shared: { ...PLAIN_SHARED, width: 656 },
  },
  "a width that is no multiple of 8": { format: "channel", width: 43 },
  "a gated shared expert that is not quantised": { format: "static", sharedFormat: "bf16", shared: GATED_SHARED },
  "down projections that are not quantised": { format: "block", downFormat: "bf16" },
  "FP4 weights": { format: "nvfp4", shared: PLAIN_SHARED },
  "2:4 sparse weights": { format: "sparse", width: 192 },
  "tensors named w1, w3 and w2": { format: "tensor", ...GROUPED, naming: "numbered", shared: PLAIN_SHARED },
  "stacked tensors": { format: "bf16", naming: "stacked", shared: GATED_SHARED },
  "stacked tensors quantised at load": { format: "bf16", naming: "stacked", quantize: true, shared: GATED_SHARED },
};

function times(matrix: Float64Array, x: Float64Array) {
  return new Float64Array(matrix.length / x.length).map((_, row) =>
    x.reduce((sum, value, column) => sum + value * matrix[row * x.length + column], 0),
  );
}

/** In FP8 products, each code times its group's scale, a multiple of 2^-10, is divided by 8 and rounded to FP8. */
function roundNvfp4(weights: Float64Array, globalScale: number) {
  const eighths = Float32Array.from(weights, (weight) => Math.round((1024 * weight) / globalScale) / 1024 / 8);
  return Float64Array.from(roundTo("F8_E4M3", eighths), (value) => 8 * value * globalScale);
}

/** Draws a layer's tensors, and gives its forward pass in float64, by the weights of FP8 products or of wider ones. */
function drawLayer(spec: MoeCase & Pick<MoeSpec, keyof typeof DEFAULTS>, inF8 = false) {
  const { hidden, routing, shared, naming } = spec;
  const random = seededRandom(1);
  const tensors = new Map<string, TestTensor>();
  const draw = (shape: number[], size: number, mean = 0): TestTensor => {
    const values = new Float32Array(shape[0] * (shape[1] ?? 1)).map(() => mean + size * (random() - 0.5));
    return { dtype: "BF16", shape, values: roundTo("BF16", values) };
  };
  const plain = (name: string, tensor: TestTensor) => {
    tensors.set(name, tensor);
    return new Float64Array(tensor.values);
  };
  const linear = (name: string, rows: number, columns: number, format: TestFormat) => {
    const matrix = draw([rows, columns], (2 + 3 * random()) / Math.sqrt(columns));
    const { stored, exact } = TEST_FORMATS[format].encode(matrix, false);
    for (const [suffix, tensor] of Object.entries(stored)) tensors.set(`${name}.${suffix}`, tensor);
    if (inF8 && format === "nvfp4") return roundNvfp4(exact, stored.weight_scale_2.values[0]);
    return spec.quantize ? quantizeTiles(matrix, [1, columns]).exact : exact;
  };
  const expert = (name: string, width: number, format: TestFormat, parts = ["gate_proj", "up_proj", "down_proj"]) => {
    const [gate, up] = [0, 1].map((part) => linear(`moe.${name}.${parts[part]}`, width, hidden, format));
    const down = linear(`moe.${name}.${parts[2]}`, hidden, width, spec.downFormat ?? format);
    return (x: Float64Array) => {
      const ups = times(up, x);
      return times(
        down,
        times(gate, x).map((value, i) => value * sigmoid(value) * ups[i]),
      );
    };
  };
  const stack = (name: string, parts: string[], shape: number[]) => {
    const names = routed.flatMap((_, index) => parts.map((part) => `moe.experts.${index}.${part}.weight`));
    const values = Float32Array.from(names.flatMap((part) => [...(tensors.get(part) as TestTensor).values]));
    for (const part of names) tensors.delete(part);
    tensors.set(`moe.experts.${name}`, { dtype: "BF16", shape: [routing.experts, ...shape], values });
  };

  const norm = plain("norm.weight", draw([hidden], 0.5, 1));
  const router = plain("moe.gate.weight", draw([routing.experts, hidden], 0.5));
  const bias = spec.correctionBias ? plain("moe.gate.e_score_correction_bias", draw([routing.experts], 1)) : undefined;
  const routed = Array.from({ length: routing.experts }, (_, index) =>
    expert(`experts.${index}`, spec.width, spec.format, naming === "numbered" ? ["w1", "w3", "w2"] : undefined),
  );
  const always = shared && expert(shared.module, shared.width, spec.sharedFormat ?? spec.format);
  const gate = shared?.gate && plain(`moe.${shared.gate}.weight`, draw([1, hidden], 0.5));
  if (naming === "stacked") {
    stack("gate_up_proj", ["gate_proj", "up_proj"], [2 * spec.width, hidden]);
    stack("down_proj", ["down_proj"], [hidden, spec.width]);
  }

  const forward = (input: Float64Array) => {
    const size = Math.sqrt(times(input, input)[0] / hidden + EPSILON);
    const x = input.map((value, i) => (value / size) * norm[i]);
    const picks = [...referenceRouting(routing, times(router, x), bias)];
    const terms = picks.map(([index, weight]) => ({ weight, values: routed[index](x) }));
    if (always) terms.push({ weight: gate ? sigmoid(times(gate, x)[0]) : 1, values: always(x) });
    return input.map((value, i) => terms.reduce((sum, { weight, values }) => sum + weight * values[i], value));
  };
  return { tensors, forward };
}

/** Small beside what the experts add, and exact in bf16. */
const inputAt = (row: number, column: number) => ((((row + 3) * (column + 7) ** 2) % 61) - 30) / 256;

function buildLayer(shard: Shard, spec: Omit<MoeSpec, "name" | "norm">): ReturnType<LayerRun["build"]> {
  const layer = new Moe(shard, { ...spec, name: "moe", norm: rmsNorm(shard, "norm", spec.hidden, EPSILON) });
  return [spec.hidden, (recorder, input) => layer.forward(recorder, input, 1)];
}

function relativeError(got: Float32Array, want: Float64Array) {
  return Math.hypot(...want.map((value, i) => got[i] - value)) / Math.hypot(...want);
}

/**
 * `tolerances` has, for each count of rows, the largest error of a row as a share of its size. Steps of
 * `f8Rows` or more multiply in FP8.
 */
export function testMoeLayers(
  device: DeviceChoice,
  dtype: "f32" | "bf16",
  tolerances: Record<number, number>,
  f8Rows = Infinity,
) {
  const newFolder = scratchFolders();
  const rowCounts = Object.keys(tolerances).map(Number);
  test.each(Object.keys(CASES))("experts with %s match float64, split either way over 1 to 4 ranks", async (name) => {
    const spec = { ...DEFAULTS, ...CASES[name] };
    const { tensors, forward } = drawLayer(spec);
    const forwardInF8 = f8Rows < Infinity ? drawLayer(spec, true).forward : forward;
    const [wide, inF8] = [forward, forwardInF8].map((apply) =>
      Array.from({ length: Math.max(...rowCounts) }, (_, row) =>
        apply(new Float64Array(spec.hidden).map((_, column) => inputAt(row, column))),
      ),
    );
    const folder = newFolder();
    await writeSafetensors(join(folder, "model.safetensors"), tensors);
    const checkpoint = await openCheckpoint(folder);
    for (const [ranks, expertParallel] of [[1], [2], [3], [4], [2, true], [4, true]] as const) {
      const steps = await runLayer(device, {
        checkpoint,
        format: spec.format,
        ranks,
        plan: { dtype, expertParallel, quantize: spec.quantize ?? false },
        rowCounts,
        inputAt,
        build: (shard) => buildLayer(shard, spec),
      });
      for (const rows of steps) {
        const expected = rows.length >= f8Rows ? inF8 : wide;
        const errors = rows.map((parts, row) => relativeError(sumOfRanks(parts, spec.hidden), expected[row]));
        const label = `${rows.length} rows, ${ranks} ranks${expertParallel ? " with whole experts" : ""}`;
        expect(Math.max(...errors), label).toBeLessThan(tolerances[rows.length]);
      }
    }
    checkpoint.refuseUnused([]);
    checkpoint.close();
  });
}

export function testMoeInvariance(device: DeviceChoice) {
  test.each(["bf16", "block"] as const)("experts in %s give a row the same bits in any step", async (format) => {
    const spec = { ...DEFAULTS, ...GROUPED, hidden: 384, shared: GATED_SHARED };
    const [alone, ...others] = await runLayer(device, {
      checkpoint: new DummyCheckpoint(),
      format,
      ranks: 1,
      rowCounts: [1, 5, 12, 90, 400],
      inputAt,
      build: (shard) => buildLayer(shard, spec),
    });
    expect(alone[0][0].every(Number.isFinite)).toBe(true);
    for (const rows of others) expect(rows[0], `${rows.length} rows`).toEqual(alone[0]);
  });
}
