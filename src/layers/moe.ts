import { lengthOf, type Range, span } from "../checkpoint/range.js";
import {
  EXPERT_ROW_MULTIPLE,
  type ExpertsOp,
  type Norm,
  ROW_GROUP,
  type Routing,
  type Tensor,
} from "../program/ops.js";
import type { Recorder } from "../program/recorder.js";
import { roundUp, sliceColumns } from "../program/tensors.js";
import { type LinearWeights, storedAlike } from "../quant/device-weights.js";
import { leadingZeros, wholePiece } from "../quant/layout.js";
import type { StoredLinear } from "../quant/stored-linear.js";
import type { Block } from "./decoder.js";
import { channelPieces } from "./mlp.js";
import { splitExperts, splitMlp } from "./partition.js";
import type { RoutingSpec } from "./routing.js";
import type { RankGroup, Shard } from "./shard.js";
import { type ExpertShape, readExpert, readExperts, type StoredExpert } from "./stored-experts.js";

export interface MoeSpec extends ExpertShape {
  /** The module that holds `gate` and `experts`. */
  name: string;
  norm: Norm;
  routing: RoutingSpec;
  /** The router has an `e_score_correction_bias`. */
  correctionBias?: boolean;
  /** An MLP that every token takes, and the linear whose sigmoid multiplies it. Both are named within `name`. */
  shared?: { module: string; width: number; gate?: string };
}

/** Experts that run as one op. */
type Bank = Pick<ExpertsOp, "firstExpert" | "routedCount" | "shared" | "gateUp" | "down">;

function stackExperts(shard: Shard, experts: readonly StoredExpert[], channels: Range): Pick<Bank, "gateUp" | "down"> {
  const hidden = experts[0].down.rows;
  const zeros = leadingZeros(experts[0].down, channels);
  const gateUpRows = roundUp(2 * (zeros + lengthOf(channels)), EXPERT_ROW_MULTIPLE);
  const downRows = roundUp(hidden, EXPERT_ROW_MULTIPLE);
  return {
    gateUp: shard.weights.linear({
      rows: experts.length * gateUpRows,
      pieces: experts.flatMap(({ inputs }, index) => channelPieces(inputs, channels, index * gateUpRows + 2 * zeros)),
      interleaved: true,
      columns: span(0, hidden),
    }),
    down: shard.weights.linear({
      rows: experts.length * downRows,
      pieces: experts.map(({ down }, index) => wholePiece(down, index * downRows)),
      columns: channels,
    }),
  };
}

function stackable(a: StoredExpert, b: StoredExpert): boolean {
  return (
    a.down.columns === b.down.columns &&
    storedAlike([a.inputs[0].source, b.inputs[0].source]) &&
    storedAlike([a.down, b.down])
  );
}

/** Ranks always split a shared expert's channels, so it counts once. It joins the others if its share is like theirs. */
function loadBanks(shard: Shard, spec: MoeSpec): Bank[] {
  const { name, routing, width } = spec;
  const { modules, group } = shard;
  const byExpert = shard.expertParallel && group.size > 1;
  const held = byExpert ? splitExperts(routing.experts, group) : span(0, routing.experts);
  const channels = byExpert ? span(0, width) : splitMlp(width, group);
  const routed = readExperts(modules, `${name}.experts`, routing.experts, spec).slice(held.start, held.end);
  const place = { firstExpert: held.start, routedCount: routed.length };
  const shared = spec.shared && readExpert(modules, `${name}.${spec.shared.module}`, { ...spec, ...spec.shared });
  if (shared && !byExpert && stackable(shared, routed[0])) {
    return [{ ...place, shared: true, ...stackExperts(shard, [...routed, shared], channels) }];
  }
  const banks = [{ ...place, shared: false, ...stackExperts(shard, routed, channels) }];
  if (!shared) return banks;
  const alone = stackExperts(shard, [shared], splitMlp(shared.down.columns, group));
  return [...banks, { ...place, routedCount: 0, shared: true, ...alone }];
}

/** A mixture of experts. Every rank routes every token, and an all-reduce sums what the ranks' shares give. */
export class Moe implements Block {
  private readonly group: RankGroup;
  private readonly norm: Norm;
  private readonly routing: Routing;
  /** Gives the experts' logits, and the shared expert's in a column of its own. */
  private readonly router: LinearWeights;
  private readonly sharedColumn?: number;
  private readonly banks: Bank[];

  constructor(shard: Shard, spec: MoeSpec) {
    const { name, hidden, routing, shared } = spec;
    const { modules, memory } = shard;
    const read = (module: string, rows: number): StoredLinear =>
      modules.head(`${name}.${module}`, { rows, columns: hidden });
    const pieces = [wholePiece(read("gate", routing.experts), 0)];
    if (shared?.gate) {
      this.sharedColumn = roundUp(routing.experts, ROW_GROUP);
      pieces.push(wholePiece(read(shared.gate, 1), this.sharedColumn));
    }
    const rows = this.sharedColumn ? this.sharedColumn + 1 : routing.experts;
    // Rounding the router's input to FP8 would change its choices.
    this.router = { ...shard.weights.asStored({ rows, pieces, columns: span(0, hidden) }), quantize: undefined };
    const bias = spec.correctionBias && modules.vector(`${name}.gate.e_score_correction_bias`, routing.experts, 0);
    this.routing = { ...routing, bias: bias ? memory.floats(bias) : undefined };
    this.group = shard.group;
    this.norm = spec.norm;
    this.banks = loadBanks(shard, spec);
  }

  forward(recorder: Recorder, hidden: Tensor, gain: number): Tensor {
    const { norm, routing, sharedColumn } = this;
    const logits = recorder.linear({ input: hidden, norm, ...this.router }, "f32");
    const unpadded = (tensor: Tensor): Tensor => sliceColumns(tensor, 0, this.router.weight.columns);
    const addBank = (residual: Tensor | undefined, bank: Bank): Tensor => {
      const output = recorder.activation(hidden.rows, hidden.columns);
      recorder.add({
        op: "experts",
        input: unpadded(hidden),
        norm,
        logits: sliceColumns(logits, 0, routing.experts),
        routing,
        ...bank,
        sharedLogit: bank.shared && sharedColumn ? sliceColumns(logits, sharedColumn, 1) : undefined,
        quantize: recorder.shape.quantize,
        gain,
        residual: residual && unpadded(residual),
        output: unpadded(output),
      });
      return output;
    };
    const [first, ...rest] = this.banks;
    const sum = rest.reduce(addBank, addBank(this.group.rank === 0 ? hidden : undefined, first));
    return recorder.allReduce(sum, this.group.size);
  }
}
