// Rotates the rows of sequences with several new tokens, and adds their keys and values to the cache.
#include "cuda/attention/heads.cuh"
#include "cuda/attention/kernels.h"

namespace octavo::cuda {
namespace {

constexpr int kThreads = 128;

// A block a token. Queries are rotated in place.
template <int kHeadSize, typename Cached>
__global__ void __launch_bounds__(kThreads) appendToCache(const __grid_constant__ AttentionOp op, const Step* step) {
  using Share = HeadShare<kHeadSize>;
  __shared__ HeadTables<kHeadSize> tables;
  letNextKernelStart();
  const int row = blockIdx.x;
  const Sequence& sequence = step->sequenceOfRow(row);
  if (sequence.rowCount == 1) return;
  const int position = sequence.positionOf(row), block = step->at(sequence.blocks)[blockIndexOf(op, position)];
  tables.fill(op, position);
  __syncthreads();
  awaitEarlierKernels();

  const int count = op.heads + 2 * op.kvHeads;
  for (int first = 0; first < count; first += kThreads / Share::kLanes) {
    const int index = first + threadIdx.x / Share::kLanes, kvIndex = index - op.heads;
    bf16* source = op.qkv.row<bf16>(row) + index * kHeadSize;
    Share head{};
    if (index < count) head.load(source);
    head.transform(op, kvIndex < 0 ? HeadKind::query : kvIndex < op.kvHeads ? HeadKind::key : HeadKind::value, tables);
    if (kvIndex < 0) {
      head.store(source);
    } else if (index < count) {
      const size_t cacheRow = keyRowOf(op, block, kvIndex % op.kvHeads, position) + kvIndex / op.kvHeads * op.blockSize;
      head.store(static_cast<Cached*>(op.cache.data) + cacheRow * kHeadSize);
    }
  }
}

}  // namespace

Launch compileAppend(Context& context, const AttentionOp& op) {
  return withHeadType(op, [&]<int kHeadSize, typename Cached>() -> Launch {
    const auto kernel = context.load(appendToCache<kHeadSize, Cached>);
    return [=, &context](const StepShape& shape) {
      context.launch(kernel, {dim3(shape.tokens), kThreads}, op, context.step);
    };
  });
}

}  // namespace octavo::cuda
