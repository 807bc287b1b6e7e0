/** The contract between TypeScript and both back ends. native/core/ops mirrors each family field for field. */

import type { AttentionOp } from "./ops/attention.js";
import type { AllGatherOp, AllReduceOp, PeerOp } from "./ops/collectives.js";
import type { DeltaOp } from "./ops/delta.js";
import type { CopyRowsOp, LookUpDraftsOp, SpreadLogitsOp } from "./ops/draft.js";
import type { ExpertsOp } from "./ops/experts.js";
import type { LatentAttentionOp } from "./ops/latent-attention.js";
import type { AddBiasOp, LinearOp, PackOp } from "./ops/linear.js";
import type { EmbedOp, RecordTokensOp, SelectOutputsOp } from "./ops/lookup.js";
import type { SampleOp } from "./ops/sample.js";
import type { DequantizeVectorsOp, QuantizeVectorsOp } from "./ops/vector-fp8.js";

export * from "./ops/attention.js";
export * from "./ops/collectives.js";
export * from "./ops/delta.js";
export * from "./ops/draft.js";
export * from "./ops/experts.js";
export * from "./ops/latent-attention.js";
export * from "./ops/linear.js";
export * from "./ops/lookup.js";
export * from "./ops/operands.js";
export * from "./ops/sample.js";
export * from "./ops/vector-fp8.js";

export type Op =
  | PackOp
  | QuantizeVectorsOp
  | DequantizeVectorsOp
  | EmbedOp
  | LinearOp
  | AttentionOp
  | LatentAttentionOp
  | DeltaOp
  | ExpertsOp
  | SelectOutputsOp
  | AllReduceOp
  | AllGatherOp
  | PeerOp
  | RecordTokensOp
  | SampleOp
  | LookUpDraftsOp
  | CopyRowsOp
  | SpreadLogitsOp
  | AddBiasOp;
