import type { DeviceOptions, DeviceTraits } from "../../program/addon.js";
import { GRAPH_SEQUENCE_ROWS } from "../../program/buckets.js";
import { DTYPE_BYTES, type Op } from "../../program/ops.js";
import { tensorBytes } from "../../program/tensors.js";
import { type AttentionCase, attentionData, attentionStep, placeAttention, reserveCache } from "./attention-case.js";
import {
  type Batch,
  type Benchmark,
  copies,
  fillRandomly,
  inLaps,
  linearBenchmark,
  MOST_CAPTURED_ROWS,
  type Workload,
} from "./benchmarks.js";
import type { LinearCase } from "./linear-case.js";
import { placeSample, type SampleRequest, sampleData, sampleStep } from "./sample-case.js";
import type { Testbed } from "./testbed.js";

type Heads = Pick<AttentionCase, "heads" | "groupSize" | "headSize">;

function attentionBenchmark(heads: Heads, f8Cache: boolean, [sequences, context, rows, shared]: Batch): Benchmark {
  const each = (value: number): number[] => new Array(sequences).fill(value);
  const spec = {
    ...heads,
    rope: 1,
    f8Cache,
    contexts: each(context),
    shared: each(shared ? context : 0),
    steps: [each(rows)],
  };
  const place = (bed: Testbed): Workload => {
    const data = attentionData(spec);
    const op = placeAttention(bed, spec, data, reserveCache(bed, spec, data), data.steps[0]);
    const tokens = (shared ? 1 : sequences) * context + sequences * rows;
    const cacheBytes = tokens * 2 * op.kvHeads * op.headSize * DTYPE_BYTES[op.cache.dtype];
    const layers = copies(cacheBytes, () => ({ ...op, cache: fillRandomly(bed, reserveCache(bed, spec, data)) }));
    const capturable = rows <= GRAPH_SEQUENCE_ROWS;
    return {
      ops: inLaps(layers, capturable),
      step: attentionStep(op, data, data.steps[0]),
      capturable,
      bytes: cacheBytes + tensorBytes(op.qkv) + tensorBytes(op.output),
      flops: 4 * sequences * rows * (context + (rows + 1) / 2) * op.heads * op.headSize,
    };
  };
  const shape = `${heads.heads}/${heads.heads / heads.groupSize}x${heads.headSize} ${f8Cache ? "f8" : "bf16"}`;
  const work = rows <= GRAPH_SEQUENCE_ROWS ? "decode" : "prefill";
  return {
    name: `attention ${work} ${shape} streams=${sequences} ${shared ? "shared" : "context"}=${context} rows=${rows}`,
    place,
  };
}

/** Logits come straight from the head, so they are not rotated out of the cache. */
function sampleBenchmark(name: string, request: SampleRequest, outputs: number): Benchmark {
  const place = (bed: Testbed): Workload => {
    const spec = { vocabulary: 128_256, outputs, requests: [request] };
    const data = sampleData(spec);
    const ops = new Array<Op>(8).fill(placeSample(bed, spec, data));
    return { ops, step: sampleStep(data), capturable: true, bytes: data.logits.bytes.length, flops: 0 };
  };
  return { name: `sample ${name} outputs=${outputs}`, place };
}

const FORMATS = {
  static: { weights: "row", quantize: "static" },
  /** The op before has already written f8. */
  prequantized: { weights: "row", quantize: "static", input: "f8" },
  channel: { weights: "row", quantize: "token" },
  block: { weights: "block", quantize: "token" },
  "block-prequantized": { weights: "block", quantize: "static", input: "f8" },
  vector: { weights: "vector", quantize: "token" },
  sparse: { weights: "sparse", quantize: "token" },
  fp4: { weights: "fp4", quantize: "token" },
  grouped: { weights: "grouped", quantize: "token" },
  bf16: { weights: "bf16" },
} as const;

const FUSIONS = {
  norm: { norm: "rms" },
  gated: { norm: "rms", gated: true, activation: "silu" },
  residual: { residual: true },
  head: { norm: "rms", output: "f32" },
} as const;

const REQUESTS: Record<string, SampleRequest> = {
  greedy: {},
  temperature: { temperature: 1 },
  "top-p": { temperature: 0.7, topP: 0.9 },
  "top-k-top-p": { temperature: 0.7, topK: 20, topP: 0.9 },
  penalties: { temperature: 0.7, repetitionPenalty: 1.1, presencePenalty: 0.5 },
  logprobs: { topCount: 5 },
};

interface Suite {
  /** n × k, each timed in every format, with no fusion. */
  shapes: (readonly [n: number, k: number])[];
  /** A model's own linears, with their fusions. */
  layer: (readonly [n: number, k: number, fusion: keyof typeof FUSIONS])[];
  rows: number[];
  heads: Heads[];
  batches: Batch[];
  outputs: number[];
}

// biome-ignore format: a table
const SUITES: Record<DeviceOptions["kind"], Suite> = {
  // Llama-3.1-8B, with some shapes of Llama-3.2-1B, Qwen3-0.6B, granite-20b-code and DeepSeek-V3.
  cuda: {
    shapes: [[6144, 4096], [4096, 4096], [28672, 4096], [4096, 14336], [2112, 7168], [1024, 3072]],
    layer: [[6144, 4096, "norm"], [28672, 4096, "gated"], [4096, 14336, "residual"], [128256, 4096, "head"]],
    rows: [1, 4, 16, 64, 256, 1024, 4096],
    heads: [{ heads: 32, groupSize: 4, headSize: 128 }, { heads: 32, groupSize: 4, headSize: 64 }, { heads: 48, groupSize: 48, headSize: 128 }, { heads: 16, groupSize: 4, headSize: 256 }],
    batches: [[1, 192, 1], [1, 4096, 1], [1, 32768, 1], [1, 192, 5], [1, 32768, 5], [16, 192, 1], [64, 4096, 1], [256, 192, 1], [256, 1500, 1], [32, 0, 128], [1, 0, 4096], [1, 30720, 2048], [1, 30720, 64], [16, 32768, 1, true]],
    outputs: [1, 16, 256],
  },
  // Qwen3-0.6B and SmolLM2-135M.
  cpu: {
    shapes: [[1024, 3072], [576, 576], [4096, 4096]],
    layer: [[4096, 1024, "norm"], [6144, 1024, "gated"], [3072, 576, "gated"], [576, 1536, "residual"], [49152, 576, "head"]],
    rows: [1, 4, 16, 64, 512],
    heads: [{ heads: 16, groupSize: 2, headSize: 128 }, { heads: 9, groupSize: 3, headSize: 64 }],
    batches: [[1, 192, 1], [1, 4096, 1], [16, 192, 1], [1, 0, 512]],
    outputs: [1, 16],
  },
};

/** As in a server, a linear quantises its input only where the device gains by that. */
function linearBenchmarks({ shapes, layer, rows: rowCounts }: Suite, traits: DeviceTraits): Benchmark[] {
  const formats = Object.keys(FORMATS) as (keyof typeof FORMATS)[];
  const layerFormat = traits.fp8Activations ? "static" : "channel";
  const linears = [
    ...shapes.flatMap(([n, k]) => formats.map((format) => ({ n, k, format, fusion: undefined }))),
    ...layer.map(([n, k, fusion]) => ({ n, k, format: fusion === "head" ? "bf16" : layerFormat, fusion }) as const),
  ];
  return linears.flatMap(({ n, k, format, fusion }) =>
    rowCounts.flatMap((rows) => {
      const quantizes = traits.fp8Activations && rows > traits.wideActivationRows;
      const redundant = format.endsWith("prequantized") ? !quantizes : format === "static" && !traits.fp8Activations;
      if (redundant || (fusion === "head" && rows > MOST_CAPTURED_ROWS)) return [];
      const spec: LinearCase = { rows, n, k, ...FORMATS[format], ...(fusion && FUSIONS[fusion]) };
      if (!quantizes) spec.quantize = undefined;
      return [linearBenchmark(`linear ${n}x${k} ${format}${fusion ? `+${fusion}` : ""} rows=${rows}`, spec)];
    }),
  );
}

export function denseBenchmarks(kind: DeviceOptions["kind"], traits: DeviceTraits): Benchmark[] {
  const suite = SUITES[kind];
  return [
    ...linearBenchmarks(suite, traits),
    ...suite.heads.flatMap((heads) =>
      [false, true].flatMap((f8Cache) => suite.batches.map((batch) => attentionBenchmark(heads, f8Cache, batch))),
    ),
    ...Object.entries(REQUESTS).flatMap(([name, request]) =>
      suite.outputs.map((outputs) => sampleBenchmark(name, request, outputs)),
    ),
  ];
}
