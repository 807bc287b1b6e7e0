/** Runs the unquantised model an op at a time, and looks at what its linears and its KV cache are given. */

import { type StoredType, widen } from "../checkpoint/stored-tensor.js";
import { UserError } from "../errors.js";
import type { ModelSource } from "../model/api.js";
import type { NativeDevice, ProgramId } from "../program/addon.js";
import {
  type AttentionOp,
  type BufferId,
  DTYPE_BYTES,
  type LatentAttentionOp,
  type LinearOp,
  type Norm,
  type Op,
  type Tensor,
} from "../program/ops.js";
import { Header } from "../program/step-layout.js";
import { largestMagnitude } from "./rounding.js";
import { measurePerplexity, type Scoring } from "./scorer.js";
import { parentOf, tensorsByMatrix } from "./survey.js";

export interface InputRecord {
  largest: number;
  /** For each column, over all tokens. */
  squares: Float64Array;
}

export interface Calibration {
  /** By the name of the weight. Experts multiply inside an op of their own, and have none. */
  inputs: Map<string, InputRecord>;
  /** The largest key and value, by attention module. */
  caches: Map<string, { key: number; value: number }>;
}

class Watcher {
  tensorsOf = new Map<BufferId, Set<string>>();
  /** The module that holds the last linear, and so the attention that follows it. */
  private parent = "";

  constructor(
    private readonly device: NativeDevice,
    private readonly calibration: Calibration,
  ) {}

  /** Before the op runs, since it may overwrite its input. */
  watch(op: Op, rows: number): void {
    if (op.op === "linear" && op.extent === "tokens") this.watchLinear(op, rows);
    if (op.op === "attention") this.watchAttention(op, rows);
    if (op.op === "latentAttention") this.watchLatents(op, rows);
  }

  private readRows({ buffer, offset, dtype, columns, stride }: Tensor, rows = 1): Float32Array[] {
    const bytes = new Uint8Array(((rows - 1) * stride + columns) * DTYPE_BYTES[dtype]);
    this.device.download(buffer, offset, bytes);
    const values = widen(dtype.toUpperCase() as StoredType, bytes);
    return Array.from({ length: rows }, (_, row) => values.subarray(row * stride, row * stride + columns));
  }

  private normalize(rows: readonly Float32Array[], norm?: Norm): void {
    if (!norm) return;
    const [weight] = this.readRows(norm.weight);
    const [bias] = norm.bias ? this.readRows(norm.bias) : [];
    for (const row of rows) {
      const mean = norm.kind === "layer" ? row.reduce((sum, value) => sum + value) / row.length : 0;
      let squares = 0;
      for (let i = 0; i < row.length; i++) squares += (row[i] - mean) * (row[i] - mean);
      const inverse = 1 / Math.sqrt(squares / row.length + norm.epsilon);
      for (let i = 0; i < row.length; i++) row[i] = (row[i] - mean) * inverse * weight[i] + (bias?.[i] ?? 0);
    }
  }

  private watchLinear({ weight, input, norm }: LinearOp, count: number): void {
    const names = [...(this.tensorsOf.get(weight.buffer) ?? [])];
    const { inputs } = this.calibration;
    const record = inputs.get(names[0]) ?? { largest: 0, squares: new Float64Array(input.columns) };
    const rows = this.readRows(input, count);
    this.normalize(rows, norm);
    for (const row of rows) {
      record.largest = Math.max(record.largest, largestMagnitude(row));
      for (let i = 0; i < row.length; i++) record.squares[i] += row[i] * row[i];
    }
    if (!Number.isFinite(record.largest))
      throw new UserError(`The input of ${names[0]} is NaN or infinite on the calibration text`);
    for (const name of names) inputs.set(name, record);
    this.parent = parentOf(parentOf(names[0]));
  }

  /** A rotated pair counts by its length, which bounds it at any position, however far past the samples. */
  private watchAttention({ qkv, heads, kvHeads, headSize, keyNorm, rope }: AttentionOp, count: number): void {
    const rows = this.readRows(qkv, count);
    const headsFrom = (first: number): Float32Array[] =>
      rows.flatMap((row) =>
        Array.from({ length: kvHeads }, (_, head) =>
          row.subarray((first + head) * headSize, (first + head + 1) * headSize),
        ),
      );
    const keys = headsFrom(heads);
    this.normalize(keys, keyNorm);
    const [pairs, gain] = rope ? [rope.frequencies.columns, rope.gain] : [0, 1];
    for (const key of keys) {
      for (let i = 0; i < pairs; i++) key[i] = gain * Math.hypot(key[i], key[i + pairs]);
    }
    this.recordCache(keys, headsFrom(heads + kvHeads));
  }

  /** Latents and rotated keys share one scale. */
  private watchLatents({ compressed, expansion, latentNorm, rope }: LatentAttentionOp, count: number): void {
    const rows = this.readRows(compressed, count);
    this.normalize(
      rows.map((row) => row.subarray(0, expansion.columns)),
      latentNorm,
    );
    for (const row of rows) {
      for (let i = expansion.columns; rope && i < row.length; i += 2)
        row[i] = rope.gain * Math.hypot(row[i], row[i + 1]);
    }
    this.recordCache(rows, rows);
  }

  private recordCache(keys: readonly Float32Array[], values: readonly Float32Array[]): void {
    const { key, value } = this.calibration.caches.get(this.parent) ?? { key: 0, value: 0 };
    const grow = (largest: number, row: Float32Array): number => Math.max(largest, largestMagnitude(row));
    this.calibration.caches.set(this.parent, { key: keys.reduce(grow, key), value: values.reduce(grow, value) });
  }
}

/** The same device, but it runs each op of a program on its own, after calling `watch`. */
function opByOp(device: NativeDevice, watch: (op: Op, rows: number) => void): NativeDevice {
  const programs: { op: Op; program: ProgramId }[][] = [];
  const replaced: Partial<NativeDevice> = {
    compile: (ops, options) => programs.push(ops.map((op) => ({ op, program: device.compile([op], options) }))) - 1,
    run(id: ProgramId, step: Int32Array): void {
      for (const [index, { op, program }] of programs[id].entries()) {
        if (index > 0) device.wait();
        watch(op, step[Header.tokens]);
        device.run(program, step);
      }
    },
  };
  return new Proxy(device, { get: (_, name: keyof NativeDevice) => replaced[name] ?? device[name].bind(device) });
}

export async function calibrate(source: ModelSource, job: Scoring): Promise<Calibration> {
  const calibration: Calibration = { inputs: new Map(), caches: new Map() };
  await measurePerplexity(source, job, (device) => {
    const watcher = new Watcher(device, calibration);
    return {
      device: opByOp(device, (op, rows) => watcher.watch(op, rows)),
      loaded(shard): void {
        watcher.tensorsOf = tensorsByMatrix(shard);
      },
    };
  });
  return calibration;
}
