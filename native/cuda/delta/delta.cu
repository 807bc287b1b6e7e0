#include <climits>

#include "cuda/delta/kernels.h"

namespace octavo::cuda {

// On an H100 with 32 heads of 128, the forms take equal time at 12 rows for one sequence, and at 24 for many.
constexpr int kShortestChunked = 20;
static_assert(kShortestChunked > kGraphSequenceRows);

Launch compile(Context& context, const DeltaOp& op) {
  require(op.output.dtype == DType::bf16, "CUDA runs the delta rule on bf16 activations only");
  if (context.deterministic || op.output.rows < kShortestChunked) return compileRecurrentDelta(context, op, {INT_MAX});
  const DeltaSplit split{kShortestChunked};
  return [chunked = compileChunkedDelta(context, op, split),
          recurrent = compileRecurrentDelta(context, op, split)](const StepShape& shape) {
    // A graph's sequences are all short.
    if (shape.step) chunked(shape);
    recurrent(shape);
  };
}

}  // namespace octavo::cuda
