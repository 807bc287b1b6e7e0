// The two forms of the gated delta rule.
#pragma once

#include "core/ops/delta.h"
#include "cuda/context.h"

namespace octavo::cuda {

// Which of a sequence's rows take the chunked form. It yields one state, so it stops at the first that is saved.
struct DeltaSplit {
  int shortestChunked;

  OCTAVO_SHARED int chunkedRows(const Sequence& sequence) const {
    const int rows = sequence.rowCount - sequence.savedStateCount + 1;
    return rows >= shortestChunked ? rows : 0;
  }
};

using DeltaLaunch = std::function<void(const StepShape&, DeltaSplit)>;

DeltaLaunch compileChunkedDelta(Context& context, const DeltaOp& op);
// Takes the rows that the chunked form left.
DeltaLaunch compileRecurrentDelta(Context& context, const DeltaOp& op);

}  // namespace octavo::cuda
