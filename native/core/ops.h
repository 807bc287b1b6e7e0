// Every op. Only code that dispatches includes this, so that one family can change without rebuilding the others.
#pragma once

#include <variant>

#include "core/ops/attention.h"
#include "core/ops/collectives.h"
#include "core/ops/delta.h"
#include "core/ops/draft.h"
#include "core/ops/experts.h"
#include "core/ops/latent_attention.h"
#include "core/ops/linear.h"
#include "core/ops/lookup.h"
#include "core/ops/sample.h"
#include "core/ops/vector_fp8.h"

namespace octavo {

using Op = std::variant<PackOp, QuantizeVectorsOp, DequantizeVectorsOp, EmbedOp, LinearOp, ExpertsOp, AttentionOp,
                        LatentAttentionOp, DeltaOp, SelectOutputsOp, AllReduceOp, AllGatherOp, SendOp, ReceiveOp,
                        RecordTokensOp, SampleOp, LookUpDraftsOp, CopyRowsOp, SpreadLogitsOp, AddBiasOp>;

}  // namespace octavo
