// The ops that go through NCCL.
#include "collectives/nccl_group.h"
#include "core/ops/collectives.h"
#include "cuda/context.h"
#include "cuda/ordered_all_reduce.h"

namespace octavo::cuda {

Launch compile(Context& context, const AllReduceOp& op) {
  // Two addends have only one sum.
  if (context.deterministic && context.groups[op.group]->size() > 2) return compileOrderedAllReduce(context, op);
  return [&context, &group = *context.groups[op.group], tensor = op.tensor](const StepShape& shape) {
    group.allReduce(tensor.data, size_t(shape.tokens) * tensor.columns, tensor.dtype, context.stream);
    context.fence();
  };
}

// NCCL sets whole inputs end to end, and the op wants their rows side by side.
Launch compile(Context& context, const AllGatherOp& op) {
  const int ranks = op.output.columns / op.input.columns;
  const size_t rowBytes = op.input.columns * sizeof(float);
  const Allocation gathered = context.scratch(Scratch::gathered, ranks * op.input.rows * rowBytes);
  return [&context, op, ranks, rowBytes, gathered](const StepShape& shape) {
    if (shape.outputs == 0) return;
    const size_t count = size_t(shape.outputs) * op.input.columns;
    context.groups[op.group]->allGather(op.input.data, gathered.get(), count, context.stream);
    const auto* source = static_cast<const float*>(gathered.get());
    for (int rank = 0; rank < ranks; rank++) {
      check(cudaMemcpy2DAsync(op.output.row<float>(0) + rank * op.input.columns, op.output.stride * sizeof(float),
                              source + rank * count, rowBytes, rowBytes, shape.outputs, cudaMemcpyDeviceToDevice,
                              context.stream),
            "gathering logits");
    }
    context.fence();
  };
}

Launch compile(Context& context, const SendOp& op) {
  return [&context, op](const StepShape& shape) {
    context.groups[op.group]->send(op.tensor.data, op.bytes(shape.tokens), op.peer, context.stream);
    context.fence();
  };
}

Launch compile(Context& context, const ReceiveOp& op) {
  return [&context, op](const StepShape& shape) {
    context.groups[op.group]->receive(op.tensor.data, op.bytes(shape.tokens), op.peer, context.stream);
    context.fence();
  };
}

}  // namespace octavo::cuda
