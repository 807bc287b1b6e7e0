import { type Range, span } from "../checkpoint/range.js";
import type { Activation, Norm, Tensor } from "../program/ops.js";
import type { Recorder } from "../program/recorder.js";
import type { LinearWeights } from "../quant/device-weights.js";
import { gatherBias, type MatrixLayout, wholePiece } from "../quant/layout.js";
import type { StoredLinear } from "../quant/stored-linear.js";
import type { RankGroup, Shard } from "./shard.js";

function loadBias(shard: Shard, layout: MatrixLayout): Tensor | undefined {
  const values = gatherBias(layout);
  return values && shard.memory.floats(values);
}

/** Each rank computes some of the outputs from the whole input, so no rank waits for another. */
export class ColumnParallelLinear {
  private readonly weights: LinearWeights;
  private readonly bias?: Tensor;
  private readonly gated?: boolean;

  constructor(shard: Shard, outputs: Omit<MatrixLayout, "columns">) {
    const layout = { ...outputs, columns: span(0, outputs.pieces[0].source.columns) };
    this.weights = shard.weights.linear(layout);
    this.bias = loadBias(shard, layout);
    this.gated = layout.interleaved;
  }

  forward(recorder: Recorder, input: Tensor, norm?: Norm, activation?: Activation): Tensor {
    return recorder.linear({ input, norm, ...this.weights, bias: this.bias, activation, gated: this.gated });
  }
}

/**
 * Each rank multiplies some of the inputs, and an all-reduce sums the products. The bias and the residual go into
 * rank 0's GEMM and no other: its epilogue adds them in FP32 before rounding, and the sum counts them once.
 */
export class RowParallelLinear {
  private readonly group: RankGroup;
  private readonly weights: LinearWeights;
  private readonly bias?: Tensor;

  constructor(shard: Shard, source: StoredLinear, columns: Range) {
    const layout = { rows: source.rows, pieces: [wholePiece(source)], columns };
    this.group = shard.group;
    this.weights = shard.weights.linear(layout);
    this.bias = this.group.rank === 0 ? loadBias(shard, layout) : undefined;
  }

  /** residual + gain · (input · weightᵀ + bias), on every rank. */
  forward(recorder: Recorder, input: Tensor, residual: Tensor, gain: number): Tensor {
    const once = this.group.rank === 0 ? { bias: this.bias, residual } : {};
    return recorder.allReduce(recorder.linear({ input, ...this.weights, gain, ...once }), this.group.size);
  }
}
