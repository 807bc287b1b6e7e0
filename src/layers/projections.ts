/** The linears on either side of an op that works head by head. */

import { lengthOf, type Range } from "../checkpoint/range.js";
import { type Norm, ROW_GROUP, type Tensor } from "../program/ops.js";
import type { Recorder } from "../program/recorder.js";
import { roundUp, sliceColumns } from "../program/tensors.js";
import { storedAlike } from "../quant/device-weights.js";
import { leadingZeros, type Piece } from "../quant/layout.js";
import type { StoredLinear } from "../quant/stored-linear.js";
import { ColumnParallelLinear, RowParallelLinear } from "./linear.js";
import type { Shard } from "./shard.js";

interface Place {
  linear: number;
  start: number;
  width: number;
}

/** Projections of one input. Those that are stored alike run as one matrix. */
export class InputProjections {
  private readonly linears: ColumnParallelLinear[];
  private readonly places: Place[];

  /** Each projection is one module's pieces, end to end from row 0. */
  constructor(shard: Shard, projections: readonly (readonly Piece[])[]) {
    const matrices: { rows: number; pieces: Piece[] }[] = [];
    this.places = projections.map((pieces) => {
      let linear = matrices.findIndex((matrix) => storedAlike([matrix.pieces[0].source, pieces[0].source]));
      if (linear < 0) linear = matrices.push({ rows: 0, pieces: [] }) - 1;
      const matrix = matrices[linear];
      const start = matrix.rows;
      const width = pieces.reduce((sum, { rows }) => sum + lengthOf(rows), 0);
      matrix.pieces.push(...pieces.map((piece) => ({ ...piece, targetRow: start + piece.targetRow })));
      matrix.rows += roundUp(width, ROW_GROUP);
      return { linear, start, width };
    });
    this.linears = matrices.map((matrix) => new ColumnParallelLinear(shard, matrix));
  }

  /** An output for each projection. */
  forward(recorder: Recorder, input: Tensor, norm?: Norm): Tensor[] {
    const outputs = this.linears.map((linear) => linear.forward(recorder, input, norm));
    return this.places.map(({ linear, start, width }) => sliceColumns(outputs[linear], start, width));
  }
}

/** Takes this rank's heads back to the residual stream. */
export class OutputProjection {
  private readonly linear: RowParallelLinear;
  private readonly width: number;
  /** Where the heads go when the weights need zeros in front of them. */
  private readonly padded?: Tensor;

  constructor(shard: Shard, source: StoredLinear, columns: Range) {
    const zeros = leadingZeros(source, columns);
    this.linear = new RowParallelLinear(shard, source, columns);
    this.width = lengthOf(columns);
    this.padded = zeros > 0 ? shard.paddedActivations(zeros, this.width) : undefined;
  }

  /** `writeHeads` records the op that fills its argument. */
  forward(recorder: Recorder, writeHeads: (output: Tensor) => void, residual: Tensor, gain: number): Tensor {
    const { padded, width } = this;
    const input = padded ? { ...padded, rows: residual.rows } : recorder.activation(residual.rows, width);
    writeHeads(sliceColumns(input, padded ? padded.columns - width : 0, width));
    return this.linear.forward(recorder, input, residual, gain);
  }
}
