// The kernels that a linear is made of. Each compiles to a launch over its first `rows` rows.
#pragma once

#include "core/ops/linear.h"
#include "cuda/context.h"

namespace octavo::cuda {

// Up to this many rows, a linear streams its weights past 16-bit activations.
constexpr int kStreamedRows = 8;

using RowLaunch = std::function<void(int rows)>;

// The scale of each token of a dynamically quantised input; null otherwise. kInputScalePadding spare floats
// follow, so that a kernel can copy a whole tile's worth.
using InputScales = float*;
constexpr int kInputScalePadding = 256;

// Applies the op's norm and quantisation to its input, giving `prepared`.
RowLaunch compileInputPreparation(Context& context, const LinearOp& op, const Tensor& prepared, InputScales scales);

// Up to kStreamedRows rows of bf16. It applies the op's norm itself, up to kWidestStreamedNorm columns.
RowLaunch compileStreamedGemm(Context& context, const LinearOp& op);
constexpr int kWidestStreamedNorm = 8192;

// Hopper. The input has no norm, and has the weights' type.
RowLaunch compileWarpgroupGemm(Context& context, const LinearOp& op, InputScales scales);

// Any card. The input is bf16 and has no norm.
RowLaunch compileGenericGemm(Context& context, const LinearOp& op);

}  // namespace octavo::cuda
