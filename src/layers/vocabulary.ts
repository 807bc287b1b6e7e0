import { lengthOf, type Range, span } from "../checkpoint/range.js";
import type { Matrix, Norm, Tensor } from "../program/ops.js";
import type { Recorder } from "../program/recorder.js";
import type { LinearWeights } from "../quant/device-weights.js";
import type { StoredLinear } from "../quant/reader.js";
import { splitVocabulary } from "./partition.js";
import type { Shard } from "./shard.js";

/** Rows past the end of the source are zeros. */
function loadRows(shard: Shard, source: StoredLinear, range: Range): LinearWeights {
  const rows = { start: Math.min(range.start, source.rows), end: Math.min(range.end, source.rows) };
  const pieces = [{ source, rows, targetRow: 0 }];
  return shard.weights.asStored({ rows: lengthOf(range), pieces, columns: span(0, source.columns) });
}

export interface VocabularySpec {
  embedding: StoredLinear;
  embeddingGain?: number;
  /** Learned positions. */
  positions?: StoredLinear;
  finalNorm: Norm;
  /** Whether the embedding serves as the head, where the checkpoint stores no other. */
  tied: boolean;
  logitGain?: number;
}

const HEAD = "lm_head";

/** The embedding, which the first stage holds, and the head, which the last does. Both are split by token. */
export class Vocabulary {
  readonly width: number;
  private readonly ranks: number;
  private readonly tokens: Range;
  private readonly table?: Matrix;
  private readonly positions?: Matrix;
  private readonly head?: LinearWeights;

  constructor(
    shard: Shard,
    private readonly spec: VocabularySpec,
  ) {
    const { embedding, positions } = spec;
    const { group, stage, modules } = shard;
    this.width = embedding.columns;
    this.ranks = group.size;
    this.tokens = splitVocabulary(embedding.rows, group);
    if (stage.rank === 0) {
      this.table = loadRows(shard, embedding, this.tokens).weight;
      // Like a row-parallel bias, positions must enter the all-reduce once.
      if (positions && group.rank === 0) this.positions = loadRows(shard, positions, span(0, positions.rows)).weight;
    }
    const shape = { rows: embedding.rows, columns: embedding.columns };
    const head = spec.tied && !modules.has(HEAD) ? embedding : modules.head(HEAD, shape);
    if (stage.rank < stage.size - 1) return;
    this.head = head === embedding && this.table ? { weight: this.table } : loadRows(shard, head, this.tokens);
  }

  embed(recorder: Recorder): Tensor {
    const op = { table: this.table as Matrix, firstToken: this.tokens.start, positions: this.positions };
    return recorder.allReduce(recorder.embed({ ...op, gain: this.spec.embeddingGain ?? 1 }), this.ranks);
  }

  /** Every rank draws the same tokens from the same logits, so each keeps its own history up to date. */
  sample(recorder: Recorder, hidden: Tensor): void {
    const { finalNorm: norm, logitGain: gain, embedding } = this.spec;
    const input = recorder.selectOutputs(hidden);
    const logits = recorder.linear({ extent: "outputs", input, norm, ...(this.head as LinearWeights), gain }, "f32");
    recorder.sample(recorder.allGather(logits, this.ranks), embedding.rows);
  }
}
