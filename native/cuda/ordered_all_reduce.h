#pragma once

#include "core/ops/collectives.h"
#include "cuda/context.h"

namespace octavo::cuda {

// Sums in FP32 and in rank order. NCCL's order depends on a value's place in its tensor and on the tensor's size.
Launch compileOrderedAllReduce(Context& context, const AllReduceOp& op);

}  // namespace octavo::cuda
