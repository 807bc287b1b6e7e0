// Rotates every row of a step that appends (see StepShape), and adds their keys and values to the cache.
#include "cuda/attention/heads.cuh"
#include "cuda/attention/kernels.h"

namespace octavo::cuda {
namespace {

constexpr int kThreads = 128;

template <typename Row>
__device__ void zeroLaterValues(const AttentionOp& op, uint32_t firstCacheRow) {
  const int chunks = (~firstCacheRow & (pageRunOf(op) - 1)) * Row::kChunks;
  for (int index = threadIdx.x; index < chunks * op.kvHeads; index += kThreads) {
    const size_t row = firstCacheRow + (index / chunks * 2 + 1) * op.blockSize + 1;
    static_cast<uint4*>(op.cache.data)[row * Row::kChunks + index % chunks] = {};
  }
}

// A block a token. Queries are rotated in place, unless the prefill kernel does that.
template <int kHeadSize, typename Cached>
__global__ void __launch_bounds__(kThreads) appendToCache(const __grid_constant__ Prefill prefill) {
  const AttentionOp& op = prefill.op;
  const Step* const step = prefill.step;
  using Share = HeadShare<kHeadSize>;
  __shared__ NormWeights<kHeadSize> weights;
  __shared__ Rotation<kHeadSize> rotation;
  letNextKernelStart();
  const int row = blockIdx.x;
  const Sequence& sequence = step->sequenceOfRow(row);
  const bool rotatesLate = prefill.rotations && sequence.rowCount > kGraphSequenceRows;
  const int position = sequence.positionOf(row);
  const uint32_t firstCacheRow = keyRowOf(op, step->at(sequence.blocks), 0, position);
  weights.fill(op, kThreads);
  if (threadIdx.x < kHeadSize / 2) rotation.set(op, position, threadIdx.x);
  __syncthreads();
  awaitEarlierKernels();

  if (rotatesLate && threadIdx.x < sizeof rotation / sizeof(uint4)) {
    auto* const target = static_cast<Rotation<kHeadSize>*>(prefill.rotations) + row;
    reinterpret_cast<uint4*>(target)[threadIdx.x] = reinterpret_cast<uint4*>(&rotation)[threadIdx.x];
  }
  if (sequence.rowCount > kGraphSequenceRows && row == sequence.firstRow + sequence.rowCount - 1)
    zeroLaterValues<CacheRow<kHeadSize, Cached>>(op, firstCacheRow);
  const int count = op.heads + 2 * op.kvHeads;
  for (int first = rotatesLate ? op.heads : 0; first < count; first += kThreads / Share::kLanes) {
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

PrefillLaunch compileAppend(Context& context, const AttentionOp& op) {
  return withHeadType(op, [&]<int kHeadSize, typename Cached>() -> PrefillLaunch {
    constexpr int kRun = HeadShare<kHeadSize>::kRun;
    require(op.rope.pairs() % kRun == 0,
            "on CUDA, heads of this size rotate a multiple of " + std::to_string(2 * kRun) + " dimensions");
    const auto kernel = context.load(appendToCache<kHeadSize, Cached>);
    return [=, &context](const Prefill& prefill, int rows) { context.launch(kernel, {dim3(rows), kThreads}, prefill); };
  });
}

}  // namespace octavo::cuda
