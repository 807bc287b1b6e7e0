import { lengthOf, type Range, span } from "../checkpoint/range.js";
import type { EmbedOp, Matrix, Norm, Tensor } from "../program/ops.js";
import type { Recorder } from "../program/recorder.js";
import type { LinearWeights } from "../quant/device-weights.js";
import type { MatrixLayout } from "../quant/layout.js";
import type { StoredLinear } from "../quant/stored-linear.js";
import { splitVocabulary } from "./partition.js";
import type { RankGroup, Shard } from "./shard.js";

/** Rows past the end of the source are zeros. */
function layOutRows(source: StoredLinear, range: Range): MatrixLayout {
  const rows = { start: Math.min(range.start, source.rows), end: Math.min(range.end, source.rows) };
  return { rows: lengthOf(range), pieces: [{ source, rows, targetRow: 0 }], columns: span(0, source.columns) };
}

/** A rank's part of a matrix that has a row for each token. */
export function rowsOnRank(source: StoredLinear, group: RankGroup): MatrixLayout {
  return layOutRows(source, splitVocabulary(source.rows, group));
}

export interface EmbeddingSpec {
  embedding: StoredLinear;
  embeddingGain?: number;
  /** Learned positions. */
  positions?: StoredLinear;
}

/** Split by token. Only the first stage holds it. */
export class Embedding {
  readonly size: number;
  readonly width: number;
  protected readonly ranks: number;
  protected readonly table?: Matrix;
  private readonly op: Pick<EmbedOp, "firstToken" | "gain" | "positions">;

  constructor({ group, stage, weights }: Shard, { embedding, embeddingGain = 1, positions }: EmbeddingSpec) {
    this.size = embedding.rows;
    this.width = embedding.columns;
    this.ranks = group.size;
    this.op = { firstToken: splitVocabulary(embedding.rows, group).start, gain: embeddingGain };
    if (stage.rank > 0) return;
    this.table = weights.asStored(rowsOnRank(embedding, group)).weight;
    // Like a row-parallel bias, positions must enter the all-reduce once.
    if (positions && group.rank === 0) {
      this.op.positions = weights.asStored(layOutRows(positions, span(0, positions.rows))).weight;
    }
  }

  /** With `ahead`, each row gets the token after its own. */
  embed(recorder: Recorder, ahead?: boolean): Tensor {
    return recorder.allReduce(recorder.embed({ ...this.op, table: this.table as Matrix, ahead }), this.ranks);
  }
}

export interface VocabularySpec extends EmbeddingSpec {
  finalNorm: Norm;
  /** Whether the embedding serves as the head, where the checkpoint stores no other. */
  tied: boolean;
  logitGain?: number;
}

const HEAD = "lm_head";

/** The embedding, and the head that the last stage holds, which is split in the same way. */
export class Vocabulary extends Embedding {
  readonly finalNorm: Norm;
  private readonly logitGain?: number;
  private readonly head?: LinearWeights;

  constructor(shard: Shard, spec: VocabularySpec) {
    super(shard, spec);
    const { embedding } = spec;
    const { group, stage, modules, weights } = shard;
    this.finalNorm = spec.finalNorm;
    this.logitGain = spec.logitGain;
    const shape = { rows: embedding.rows, columns: embedding.columns };
    const head = spec.tied && !modules.has(HEAD) ? embedding : modules.head(HEAD, shape);
    if (stage.rank < stage.size - 1) return;
    this.head = head === embedding && this.table ? { weight: this.table } : weights.asStored(rowsOnRank(head, group));
  }

  /** Every rank draws the same tokens from the same logits, so each keeps its own history up to date. */
  sample(recorder: Recorder, hidden: Tensor, norm = this.finalNorm): void {
    const input = recorder.selectOutputs(hidden);
    const head = { ...(this.head as LinearWeights), gain: this.logitGain };
    const logits = recorder.linear({ extent: "outputs", input, norm, ...head }, "f32");
    recorder.sample(recorder.allGather(logits, this.ranks), this.size);
  }
}
