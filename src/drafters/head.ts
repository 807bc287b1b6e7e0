import { ColumnParallelLinear } from "../layers/linear.js";
import type { Shard } from "../layers/shard.js";
import type { Norm, Tensor } from "../program/ops.js";
import type { Recorder } from "../program/recorder.js";
import { sliceColumns } from "../program/tensors.js";
import { wholePiece } from "../quant/layout.js";
import type { StoredLinear } from "../quant/stored-linear.js";
import type { Drafter } from "./drafter.js";

/** A layer on top of the model. From the features of one position and the token at the next, it guesses a third. */
export interface Head {
  /** Of its output. */
  width: number;
  /** The features of the rows that the model has computed. */
  fromModel(recorder: Recorder, streams: readonly Tensor[]): Tensor;
  /** What stands in for them at a draft's row: its own output at the row before. */
  fromOutput(recorder: Recorder, output: Tensor): Tensor;
  advance(recorder: Recorder, features: Tensor): Tensor;
  sample(recorder: Recorder, output: Tensor): void;
}

/** Each slot keeps the head's output at its last draw, which the next pass draws from. */
export function headDrafter(shard: Shard, slots: number, head: Head): Drafter {
  const kept = shard.memory.zeros(shard.dtype, slots, head.width);
  const advance = (recorder: Recorder, features: Tensor): void => {
    const input = sliceColumns(head.advance(recorder, features), 0, head.width);
    recorder.add({ op: "copyRows", route: "keep", input, output: kept });
  };
  const recall = (recorder: Recorder): Tensor => {
    const rows = recorder.activation(recorder.shape.tokens, head.width);
    recorder.add({ op: "copyRows", route: "recall", input: kept, output: sliceColumns(rows, 0, head.width) });
    return rows;
  };
  return {
    follow: (recorder, streams) => advance(recorder, head.fromModel(recorder, streams)),
    draft: (recorder) => head.sample(recorder, recall(recorder)),
    prepareNext: (recorder) => advance(recorder, head.fromOutput(recorder, recall(recorder))),
  };
}

/** The first `width` columns of each part, normalised if it has a norm, side by side. */
export function joinRows(recorder: Recorder, width: number, ...parts: [rows: Tensor, norm?: Norm][]): Tensor {
  const joined = recorder.activation(recorder.shape.tokens, parts.length * width);
  for (const [index, [rows, norm]] of parts.entries()) {
    const [input, output] = [sliceColumns(rows, 0, width), sliceColumns(joined, index * width, width)];
    recorder.add({ op: "copyRows", route: "across", input, norm, output });
  }
  return joined;
}

/** Every rank computes all of it, which costs less than a collective. */
export function replicatedLinear(shard: Shard, source: StoredLinear): ColumnParallelLinear {
  return new ColumnParallelLinear(shard, { rows: source.rows, pieces: [wholePiece(source)] });
}
