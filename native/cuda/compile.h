// Each kernel family turns its op into a launch.
#pragma once

#include "cuda/context.h"

namespace octavo::cuda {

// Up to this many rows, a linear streams its weights past 16-bit activations.
constexpr int kStreamedRows = 8;

Launch compile(Context& context, const PackOp& op);
Launch compile(Context& context, const EmbedOp& op);
Launch compile(Context& context, const LinearOp& op);
Launch compile(Context& context, const AttentionOp& op);
Launch compile(Context& context, const AddBiasOp& op);
Launch compile(Context& context, const SelectOutputsOp& op);
Launch compile(Context& context, const SampleOp& op);

int decodeBlocksPerPart(const AttentionOp& op);

}  // namespace octavo::cuda
