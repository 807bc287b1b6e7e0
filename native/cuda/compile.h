// Each kernel family turns its op into a launch.
#pragma once

#include "core/ops.h"
#include "cuda/attention/plan.h"
#include "cuda/context.h"

namespace octavo::cuda {

Launch compile(Context& context, const PackOp& op);
Launch compile(Context& context, const QuantizeVectorsOp& op);
Launch compile(Context& context, const DequantizeVectorsOp& op);
Launch compile(Context& context, const EmbedOp& op);
Launch compile(Context& context, const LinearOp& op);
Launch compile(Context& context, const ExpertsOp& op);
Launch compile(Context& context, const AttentionOp& op);
Launch compile(Context& context, const LatentAttentionOp& op);
Launch compile(Context& context, const DeltaOp& op);
Launch compile(Context& context, const AddBiasOp& op);
Launch compile(Context& context, const SelectOutputsOp& op);
Launch compile(Context& context, const AllReduceOp& op);
Launch compile(Context& context, const AllGatherOp& op);
Launch compile(Context& context, const SendOp& op);
Launch compile(Context& context, const ReceiveOp& op);
Launch compile(Context& context, const RecordTokensOp& op);
Launch compile(Context& context, const SampleOp& op);
Launch compile(Context& context, const LookUpDraftsOp& op);
Launch compile(Context& context, const CopyRowsOp& op);
Launch compile(Context& context, const SpreadLogitsOp& op);

}  // namespace octavo::cuda
