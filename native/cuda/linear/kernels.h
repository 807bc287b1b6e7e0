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

// With a scale for each vector there are two planes of [depth tile][token]: each scale over the next depth tile's,
// then the scales themselves.
OCTAVO_SHARED inline size_t vectorScaleIndex(const Tensor& input, bool ratio, int depthTile, int token) {
  const int line = (ratio ? 0 : ceilDivide(input.columns, kScaleColumns)) + depthTile;
  return size_t(line) * roundUp(input.rows, 8) + token;
}

// FP4 weights that meet f8 inputs are rounded to f8 as value / kFp4Divisor.
constexpr float kFp4Divisor = 8;

// Applies the op's norm and quantisation to its input, giving `prepared`. For FP4 weights an f8 input is in the
// order that their decoder wants, and `prepared` has whole depth tiles.
RowLaunch compileInputPreparation(Context& context, const LinearOp& op, const Tensor& prepared, InputScales scales);

// Up to kStreamedRows rows of bf16. It applies the op's norm itself, up to kWidestStreamedNorm columns.
RowLaunch compileStreamedGemm(Context& context, const LinearOp& op);
constexpr int kWidestStreamedNorm = 8192;

// Hopper. The input has no norm, and is bf16 for bf16 weights and f8 for all others.
RowLaunch compileWarpgroupGemm(Context& context, const LinearOp& op, InputScales scales);

// Any card. The input is bf16 and has no norm.
RowLaunch compileGenericGemm(Context& context, const LinearOp& op);

}  // namespace octavo::cuda
