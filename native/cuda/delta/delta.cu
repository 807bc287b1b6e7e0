#include <climits>

#include "cuda/delta/kernels.h"

namespace octavo::cuda {

// Where the forms take equal time on an H100, with 32 heads of 128.
constexpr int kFewSequences = 4;
constexpr DeltaSplit kSplitOfFew{12}, kSplitOfMany{24};
static_assert(kSplitOfFew.shortestChunked > kGraphSequenceRows);

Launch compile(Context& context, const DeltaOp& op) {
  require(op.output.dtype == DType::bf16, "CUDA runs the delta rule on bf16 activations only");
  const bool chunks = !context.deterministic && op.output.rows >= kSplitOfFew.shortestChunked;
  return [chunked = chunks ? compileChunkedDelta(context, op) : nullptr,
          recurrent = compileRecurrentDelta(context, op)](const StepShape& shape) {
    // A graph's sequences are all short.
    if (!chunked || !shape.step) return recurrent(shape, {INT_MAX});
    const DeltaSplit split = shape.step->sequences <= kFewSequences ? kSplitOfFew : kSplitOfMany;
    chunked(shape, split);
    recurrent(shape, split);
  };
}

}  // namespace octavo::cuda
