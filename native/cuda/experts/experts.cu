#include "cuda/experts/kernels.h"

namespace octavo::cuda {

Launch compile(Context& context, const ExpertsOp& op) {
  require(op.input.dtype == DType::bf16, "activations must be bf16");
  const bool streams = !op.quantize && !context.deterministic;
  const RowLaunch few = streams ? experts::compileStreamed(context, op) : nullptr;
  const RowLaunch many = !few || op.input.rows > kStreamedRows ? experts::compileGrouped(context, op) : nullptr;
  return [few, many](const StepShape& shape) { (few && shape.tokens <= kStreamedRows ? few : many)(shape.tokens); };
}

}  // namespace octavo::cuda
