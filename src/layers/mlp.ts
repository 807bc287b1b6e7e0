import { lengthOf, type Range, span } from "../checkpoint/range.js";
import { type Activation, type Norm, ROW_GROUP, type Tensor } from "../program/ops.js";
import type { Recorder } from "../program/recorder.js";
import { roundUp } from "../program/tensors.js";
import { leadingZeros, type Piece } from "../quant/layout.js";
import type { StoredLinear } from "../quant/stored-linear.js";
import type { Block } from "./decoder.js";
import { ColumnParallelLinear, RowParallelLinear } from "./linear.js";
import { splitMlp } from "./partition.js";
import type { Shard } from "./shard.js";

/** By the names that configs use. */
export const ACTIVATIONS: Readonly<Record<string, Activation>> = {
  silu: "silu",
  swish: "silu",
  gelu: "gelu",
  gelu_new: "geluTanh",
  gelu_fast: "geluTanh",
  gelu_pytorch_tanh: "geluTanh",
  relu: "relu",
};

/** Where a projection's rows are stored. */
export interface ChannelRows {
  source: StoredLinear;
  firstRow?: number;
}

export interface MlpSpec {
  norm: Norm;
  activation: Activation;
  /** [up], or [gate, up] for activation(gate) · up. */
  inputs: readonly ChannelRows[];
  down: StoredLinear;
}

/** Some channels of each input, in alternate runs from `targetRow` on. */
export function channelPieces(inputs: readonly ChannelRows[], channels: Range, targetRow: number): Piece[] {
  return inputs.map(({ source, firstRow = 0 }, index) => ({
    source,
    rows: span(firstRow + channels.start, lengthOf(channels)),
    targetRow: targetRow + index * ROW_GROUP,
  }));
}

/** The feed-forward block, split by its inner channels. */
export class Mlp implements Block {
  private readonly norm: Norm;
  private readonly activation: Activation;
  private readonly up: ColumnParallelLinear;
  private readonly down: RowParallelLinear;

  constructor(shard: Shard, { norm, activation, inputs, down }: MlpSpec) {
    const channels = splitMlp(down.columns, shard.group);
    // Rows of zeros make the zeros that `down` expects in front: every activation maps 0 to 0.
    const zeros = leadingZeros(down, channels);
    const pieces = channelPieces(inputs, channels, inputs.length * zeros);
    const rows = inputs.length * roundUp(zeros + lengthOf(channels), ROW_GROUP);
    this.norm = norm;
    this.activation = activation;
    this.up = new ColumnParallelLinear(shard, { rows, pieces, interleaved: inputs.length > 1 });
    this.down = new RowParallelLinear(shard, down, channels);
  }

  /** hidden + gain · mlp(norm(hidden)). */
  forward(recorder: Recorder, hidden: Tensor, gain: number): Tensor {
    return this.down.forward(recorder, this.up.forward(recorder, hidden, this.norm, this.activation), hidden, gain);
  }
}
