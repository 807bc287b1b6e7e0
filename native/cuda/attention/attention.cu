#include "cuda/attention/kernels.h"

namespace octavo::cuda {

Launch compile(Context& context, const AttentionOp& op) {
  require(op.qkv.dtype == DType::bf16, "activations must be bf16");
  require(op.scale > 0, "the attention scale must be positive");
  Launch prefill = context.hopper ? compileWarpgroupPrefill(context, op) : nullptr;
  if (!prefill) prefill = compileGenericPrefill(context, op);
  return [append = compileAppend(context, op), decode = compileDecode(context, op), prefill](const StepShape& shape) {
    if (shape.appends) append(shape);
    if (shape.decodeCount > 0) decode(shape);
    if (shape.prefillCount > 0) prefill(shape);
  };
}

}  // namespace octavo::cuda
