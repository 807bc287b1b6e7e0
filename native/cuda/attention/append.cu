// Rotates the rows of sequences with many new tokens, and adds their keys and values to the cache.
#include "cuda/attention/heads.cuh"
#include "cuda/attention/kernels.h"

namespace octavo::cuda {
namespace {

constexpr int kThreads = 128;

// A block a token. Queries are rotated in place.
template <int kHeadSize, typename Cached>
__global__ void __launch_bounds__(kThreads) appendToCache(const __grid_constant__ AttentionOp op, const Step* step) {
  using Share = HeadShare<kHeadSize>;
  __shared__ NormWeights<kHeadSize> weights;
  __shared__ Rotation<kHeadSize> rotation;
  letNextKernelStart();
  const int row = blockIdx.x;
  const Sequence& sequence = step->sequenceOfRow(row);
  if (sequence.rowCount <= kGraphSequenceRows) return;
  const int position = sequence.positionOf(row);
  const uint32_t firstCacheRow = keyRowOf(op, step->at(sequence.blocks), 0, position);
  weights.fill(op, kThreads);
  if (threadIdx.x < kHeadSize / 2) rotation.set(op, position, threadIdx.x);
  __syncthreads();
  awaitEarlierKernels();

  const int count = op.heads + 2 * op.kvHeads;
  for (int first = 0; first < count; first += kThreads / Share::kLanes) {
    const int index = first + threadIdx.x / Share::kLanes, kvIndex = index - op.heads;
    bf16* source = op.qkv.row<bf16>(row) + index * kHeadSize;
    Share head(index < count ? Share::load(op, source) : typename Share::Stored{});
    const HeadKind kind = kvIndex < 0 ? HeadKind::query : kvIndex < op.kvHeads ? HeadKind::key : HeadKind::value;
    head.transform(op, kind, weights, rotation);
    if (kvIndex < 0) {
      head.forEachRun(op, [&](int dimension, const auto& run) { storeRun(source + dimension, run); });
    } else if (index < count) {
      const int page = kvIndex % op.kvHeads * 2 + kvIndex / op.kvHeads;
      head.template storeCached<Cached>(op, op.cache.data, firstCacheRow + page * op.blockSize, position);
    }
  }
}

}  // namespace

Launch compileAppend(Context& context, const AttentionOp& op) {
  return withHeadType(op, [&]<int kHeadSize, typename Cached>() -> Launch {
    constexpr int kRun = HeadShare<kHeadSize>::kRun;
    require(op.rope.pairs() % kRun == 0,
            "on CUDA, heads of this size rotate a multiple of " + std::to_string(2 * kRun) + " dimensions");
    const auto kernel = context.load(appendToCache<kHeadSize, Cached>);
    return [=, &context](const StepShape& shape) {
      context.launch(kernel, {dim3(shape.tokens), kThreads}, op, context.step);
    };
  });
}

}  // namespace octavo::cuda
