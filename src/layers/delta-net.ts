import { lengthOf, span } from "../checkpoint/range.js";
import { DELTA_TAPS, type DeltaOp, deltaSlotColumns, type Norm, type Tensor } from "../program/ops.js";
import type { Recorder } from "../program/recorder.js";
import { wholePiece } from "../quant/layout.js";
import type { StoredLinear } from "../quant/stored-linear.js";
import type { Block } from "./decoder.js";
import { type HeadRows, headPieces, listHeads } from "./head-rows.js";
import { splitHeads } from "./partition.js";
import { InputProjections, OutputProjection } from "./projections.js";
import type { Shard } from "./shard.js";

export type DeltaShape = Pick<DeltaOp, "heads" | "keyHeads" | "headSize">;

/** A projection of the layer's input, or of a narrow `bottleneck` that every rank computes whole. */
export type GateRows = HeadRows & { bottleneck?: StoredLinear };

export interface DeltaNetSpec extends DeltaShape, Pick<DeltaOp, "gateActivation"> {
  norm: Norm;
  queries: HeadRows;
  keys: HeadRows;
  values: HeadRows;
  /** One row a head. */
  beta: HeadRows;
  /** As many rows a head as `decayBias` has values for it: one, or one for each key channel. */
  decay: GateRows;
  gate: GateRows;
  /** For the queries, the keys and the values: [channels, DELTA_TAPS]. */
  convolutions: readonly Float32Array[];
  decayLog: Float32Array;
  decayBias: Float32Array;
  headNorm: Norm;
  output: StoredLinear;
}

function valuesOfHeads(values: Float32Array, heads: readonly number[], size: number): number[] {
  return heads.flatMap((head) => [...values.subarray(head * size, (head + 1) * size)]);
}

/** From [channels, taps] to [taps, channels]. */
function byTap(values: readonly number[]): Float32Array {
  const channels = values.length / DELTA_TAPS;
  return new Float32Array(values.length).map(
    (_, at) => values[(at % channels) * DELTA_TAPS + Math.floor(at / channels)],
  );
}

/** A gated delta net, split by heads. In place of a KV cache it has a state of fixed size for each sequence. */
export class DeltaNet implements Block {
  private readonly norm: Norm;
  private readonly inputs: InputProjections;
  /** For the decay and the gate: what widens a bottleneck to this rank's heads. */
  private readonly widenings: (InputProjections | undefined)[];
  private readonly op: Omit<DeltaOp, "queries" | "keys" | "values" | "beta" | "decay" | "gate" | "output">;
  private readonly output: OutputProjection;

  constructor(shard: Shard, spec: DeltaNetSpec) {
    const { headSize } = spec;
    const { memory, states } = shard;
    const { queries: held, keys, groupSize } = splitHeads(spec.heads, spec.keyHeads, shard.group);
    const heads = listHeads(held);
    // The op wants equal groups, so a rank that has parts of several gives each head a copy of its key.
    const equalGroups = lengthOf(keys) === 1 || lengthOf(keys) * groupSize === heads.length;
    const keyHeads = equalGroups ? listHeads(keys) : heads.map((head) => Math.floor(head / groupSize));
    const decaySize = spec.decayBias.length / spec.heads;

    const gates = [spec.decay, spec.gate];
    const gatePieces = [headPieces(spec.decay, heads, decaySize), headPieces(spec.gate, heads, headSize)];
    this.norm = spec.norm;
    this.inputs = new InputProjections(shard, [
      headPieces(spec.queries, keyHeads, headSize),
      headPieces(spec.keys, keyHeads, headSize),
      headPieces(spec.values, heads, headSize),
      headPieces(spec.beta, heads, 1),
      ...gates.map(({ bottleneck }, index) => (bottleneck ? [wholePiece(bottleneck)] : gatePieces[index])),
    ]);
    this.widenings = gates.map(
      ({ bottleneck }, index) => bottleneck && new InputProjections(shard, [gatePieces[index]]),
    );

    const taps = [keyHeads, keyHeads, heads].flatMap((some, kind) =>
      valuesOfHeads(spec.convolutions[kind], some, headSize * DELTA_TAPS),
    );
    const slot = deltaSlotColumns(heads.length, headSize);
    this.op = {
      op: "delta",
      heads: heads.length,
      keyHeads: keyHeads.length,
      headSize,
      convolution: memory.floats(byTap(taps), DELTA_TAPS),
      decayLog: memory.floats(spec.decayLog.subarray(held.start, held.end)),
      decayBias: memory.floats(spec.decayBias.subarray(held.start * decaySize, held.end * decaySize)),
      norm: spec.headNorm,
      gateActivation: spec.gateActivation,
      states: states.reserve("f32", slot.states),
      recentInputs: states.reserve(shard.dtype, slot.recentInputs),
      deferred: states.reserve("f32", slot.deferred),
    };
    this.output = new OutputProjection(shard, spec.output, span(held.start * headSize, heads.length * headSize));
  }

  forward(recorder: Recorder, hidden: Tensor, gain: number): Tensor {
    const [queries, keys, values, beta, ...gates] = this.inputs.forward(recorder, hidden, this.norm);
    const [decay, gate] = gates.map((input, index) => this.widenings[index]?.forward(recorder, input)[0] ?? input);
    const mix = (output: Tensor): void =>
      recorder.add({ ...this.op, queries, keys, values, beta, decay, gate, output });
    return this.output.forward(recorder, mix, hidden, gain);
  }
}
