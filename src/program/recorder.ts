import type { ProgramShape } from "./buckets.js";
import { fuseStaticQuantization } from "./fuse-quantization.js";
import type { DType, EmbedOp, LinearOp, Op, Tensor } from "./ops.js";
import { MATRIX_ROW_MULTIPLE } from "./ops.js";
import { denseTensor, roundUp, sliceColumns } from "./tensors.js";

export type LinearArguments = Omit<LinearOp, "op" | "extent" | "output" | "outputScale" | "gated" | "gain"> &
  Partial<Pick<LinearOp, "extent" | "gated" | "gain">>;

/**
 * Collects the ops of one forward pass. Every activation is padded to a multiple of 16 columns, as matrices pad their
 * rows: so rows are aligned in any type, and a linear's output lines up with its residual. No op reads the padding
 * into a real column.
 */
export class Recorder {
  private readonly ops: Op[] = [];
  private activationCount = 0;

  constructor(
    readonly shape: ProgramShape,
    private readonly dtype: DType,
    readonly history: Tensor,
  ) {}

  embed(op: Omit<EmbedOp, "op" | "history" | "output">): Tensor {
    const padded = this.activation(this.shape.tokens, op.table.columns);
    const output = sliceColumns(padded, 0, op.table.columns);
    this.ops.push({ op: "embed", ...op, history: this.history, output });
    return padded;
  }

  linear({ extent = "tokens", gated = false, gain = 1, ...op }: LinearArguments, dtype = this.dtype): Tensor {
    const columns = gated ? op.weight.rows / 2 : op.weight.rows;
    const output = sliceColumns(this.activation(op.input.rows, columns, dtype), 0, columns);
    const input = sliceColumns(op.input, 0, op.weight.columns);
    const quantize = this.shape.quantize ? op.quantize : undefined;
    this.ops.push({ op: "linear", ...op, extent, gated, gain, input, quantize, output });
    return output;
  }

  selectOutputs(input: Tensor): Tensor {
    const output = this.activation(this.shape.outputs, input.columns);
    this.ops.push({ op: "selectOutputs", input, output });
    return output;
  }

  allReduce(tensor: Tensor, ranks: number): Tensor {
    if (ranks > 1) this.ops.push({ op: "allReduce", group: "tensor", tensor });
    return tensor;
  }

  allGather(input: Tensor, ranks: number): Tensor {
    if (ranks === 1) return input;
    const output = this.activation(input.rows, input.columns * ranks, input.dtype);
    this.ops.push({ op: "allGather", group: "tensor", input, output });
    return output;
  }

  send(tensor: Tensor, stage: number): void {
    this.ops.push({ op: "send", group: "pipeline", peer: stage, tensor });
  }

  receive(columns: number, stage: number): Tensor {
    const tensor = this.activation(this.shape.tokens, columns);
    this.ops.push({ op: "receive", group: "pipeline", peer: stage, tensor });
    return tensor;
  }

  recordTokens(): void {
    this.ops.push({ op: "recordTokens", history: this.history });
  }

  sample(logits: Tensor, vocabulary: number): void {
    this.ops.push({ op: "sample", logits, vocabulary, history: this.history });
  }

  /** For ops whose layer allocates their outputs with `activation`. An activation's first use must span all of it. */
  add(op: Op): void {
    this.ops.push(op);
  }

  /** The activations still need a place: see `planArena`. */
  finish(): Op[] {
    if (this.shape.quantize) fuseStaticQuantization(this.ops);
    return this.ops;
  }

  activation(rows: number, columns: number, dtype = this.dtype): Tensor {
    return denseTensor(-++this.activationCount, dtype, rows, roundUp(columns, MATRIX_ROW_MULTIPLE));
  }
}
