import type { DeviceOptions } from "../../program/addon.js";
import { GRAPH_SEQUENCE_ROWS } from "../../program/buckets.js";
import { DTYPE_BYTES } from "../../program/ops.js";
import { matrixBytes, tensorBytes } from "../../program/tensors.js";
import { attentionStep } from "./attention-case.js";
import { type Batch, type Benchmark, copies, fillRandomly, inLaps, type Workload } from "./benchmarks.js";
import { latentData, placeLatentAttention, reserveLatentCache } from "./latent-case.js";
import type { Testbed } from "./testbed.js";

/** DeepSeek-V3's heads on one of eight cards, and all of them. */
// biome-ignore format: a table
const SUITES: Record<DeviceOptions["kind"], { heads: number[]; batches: Batch[] }> = {
  cuda: {
    heads: [16, 128],
    batches: [[1, 192, 1], [1, 4096, 1], [1, 32768, 1], [16, 4096, 1], [64, 4096, 1], [128, 8192, 1], [256, 192, 1], [256, 1500, 1], [64, 4096, 2], [32, 0, 128], [1, 0, 4096], [1, 30720, 2048], [1, 8192, 64]],
  },
  cpu: { heads: [16], batches: [[1, 192, 1], [1, 4096, 1], [16, 192, 1], [1, 0, 512]] },
};

/** Times the whole op: the cache write and both expansions too. Its work is that of the cheaper form. */
function latentBenchmark(heads: number, f8Cache: boolean, [sequences, context, rows]: Batch): Benchmark {
  const each = (value: number): number[] => new Array(sequences).fill(value);
  const spec = { heads, rope: 1, f8Cache, contexts: each(context), steps: [each(rows)] };
  const decodes = rows <= GRAPH_SEQUENCE_ROWS;
  const place = (bed: Testbed): Workload => {
    const data = latentData(spec);
    const [chunks] = data.paging.steps;
    const op = placeLatentAttention(bed, spec, data, reserveLatentCache(bed, spec, data), chunks);
    const { expansion, compressed } = op;
    const cacheBytes = sequences * (context + rows) * compressed.columns * DTYPE_BYTES[op.cache.dtype];
    const readOnce = cacheBytes + matrixBytes(expansion);
    const pairs = sequences * rows * (context + (rows + 1) / 2);
    const productsOf = (depth: number, expandedTokens: number): number =>
      pairs * heads * (op.ropeSize + depth) + sequences * expandedTokens * expansion.rows * expansion.columns;
    const absorbed = productsOf(2 * expansion.columns, rows);
    const expanded = productsOf(op.keySize + op.valueSize, context + rows);
    const layers = copies(readOnce, () => ({
      ...op,
      expansion: bed.matrix(data.expansion, expansion.rows),
      cache: fillRandomly(bed, reserveLatentCache(bed, spec, data)),
    }));
    return {
      ops: inLaps(layers, decodes),
      step: attentionStep(op, data.paging, chunks),
      capturable: decodes,
      bytes: readOnce + tensorBytes(op.queries) + tensorBytes(compressed) + tensorBytes(op.output),
      flops: 2 * Math.min(absorbed, expanded),
    };
  };
  const shape = `${decodes ? "decode" : "prefill"} heads=${heads} ${f8Cache ? "f8" : "bf16"}`;
  return { name: `latent ${shape} streams=${sequences} context=${context} rows=${rows}`, place };
}

export function latentBenchmarks(kind: DeviceOptions["kind"]): Benchmark[] {
  const { heads: counts, batches } = SUITES[kind];
  return counts.flatMap((heads) =>
    [false, true].flatMap((f8Cache) => batches.map((batch) => latentBenchmark(heads, f8Cache, batch))),
  );
}
