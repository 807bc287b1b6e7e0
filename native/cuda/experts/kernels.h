// The two ways to run experts. Each compiles to a launch over the op's first `rows` rows.
#pragma once

#include "core/ops/experts.h"
#include "cuda/linear/kernels.h"

namespace octavo::cuda::experts {

// The ops' scratch memory starts with this many bytes of the grouped path's counters, which are zero between ops.
constexpr size_t kCounterBytes = 128 * 1024;

// Up to kStreamedRows rows, with bf16 inputs to both products. Null if a row is too wide for shared memory.
RowLaunch compileStreamed(Context& context, const ExpertsOp& op);

// Any number of rows, sorted by expert. A row's bits do not depend on the other rows.
RowLaunch compileGrouped(Context& context, const ExpertsOp& op);

}  // namespace octavo::cuda::experts
