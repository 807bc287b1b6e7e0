// Each rank gathers all the addends, a piece of the tensor at a time, and sums them for itself.
#include "collectives/nccl_group.h"
#include "cuda/numeric.cuh"
#include "cuda/ordered_all_reduce.h"

namespace octavo::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 8;
constexpr size_t kPieceValues = 4 << 20;

__global__ void __launch_bounds__(kThreads) sumRanks(const bf16* addends, int ranks, int count, bf16* sums) {
  const int first = (blockIdx.x * kThreads + threadIdx.x) * kRun;
  if (first >= count) return;
  Run<float, kRun> totals{};
  for (int rank = 0; rank < ranks; rank++) {
    const auto values = loadRun<kRun>(addends + rank * count + first);
    for (int i = 0; i < kRun; i++) totals[i] += static_cast<float>(values[i]);
  }
  storeRun(sums + first, totals);
}

}  // namespace

Launch compileOrderedAllReduce(Context& context, const AllReduceOp& op) {
  require(op.tensor.dtype == DType::bf16 && op.tensor.columns % kRun == 0, "activations must be bf16, in runs of 8");
  NcclGroup& group = *context.groups[op.group];
  const Allocation addends = context.scratch(Scratch::gathered, group.size() * kPieceValues * sizeof(bf16));
  context.load(sumRanks);
  return [&context, &group, addends, tensor = op.tensor](const StepShape& shape) {
    const size_t total = size_t(shape.tokens) * tensor.columns;
    for (size_t first = 0; first < total; first += kPieceValues) {
      const int count = static_cast<int>(std::min(kPieceValues, total - first));
      bf16* piece = tensor.row<bf16>(0) + first;
      group.allGather(piece, addends.get(), count * sizeof(bf16) / sizeof(float), context.stream);
      context.fence();
      context.launch(sumRanks, {dim3(ceilDivide(count, kThreads * kRun)), kThreads},
                     static_cast<const bf16*>(addends.get()), group.size(), count, piece);
    }
    context.fence();
  };
}

}  // namespace octavo::cuda
