#include "cuda/attention/kernels.h"

namespace octavo::cuda {

Launch compile(Context& context, const AttentionOp& op) {
  require(op.qkv.dtype == DType::bf16, "activations must be bf16");
  require(op.scale > 0, "the attention scale must be positive");
  require(!op.gated && (!op.rope.frequencies || 2 * op.rope.pairs() == op.headSize),
          "CUDA lacks gated attention and partial RoPE");
  Launch prefill = context.hopper ? compileWarpgroupPrefill(context, op) : nullptr;
  if (!prefill) prefill = compileGenericPrefill(context, op);
  return [decode = compileDecode(context, op), append = compileAppend(context, op), prefill](const StepShape& shape) {
    if (shape.decodeCount > 0) decode(shape);
    if (shape.prefillCount > 0) append(shape), prefill(shape);
  };
}

}  // namespace octavo::cuda
