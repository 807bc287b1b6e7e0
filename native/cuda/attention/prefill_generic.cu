// Attention for sequences with many new tokens, on any card from Ampere on.
#include "core/ops/attention.h"
#include "cuda/attention/flash.cuh"
#include "cuda/attention/query_block.cuh"

namespace octavo::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kKeys = 64;
constexpr int kWarpKeys = kKeys / kWarps;

template <int kHeadSize, typename Cached>
struct Shape {
  using Rows = HeadRows<kHeadSize, Cached>;
  static constexpr int kTiles = kHeadSize > 128 ? 1 : 2;
  static constexpr int kRows = kWarps * kTiles * kQueryTileRows;
  static constexpr int kQueryBytes = kRows * Rows::kQueryPitch;
  static constexpr int kSharedBytes = kQueryBytes + 2 * kKeys * Rows::kPitch;
  using Block = QueryBlock<kRows, kKeys>;
};

// Values load while scores are computed, and keys while values are summed.
template <int kHeadSize, typename Cached>
__global__ void __launch_bounds__(kThreads)
    genericPrefill(const __grid_constant__ AttentionOp op, const Step* step, const AttentionWork* spans) {
  using S = Shape<kHeadSize, Cached>;
  using Rows = S::Rows;
  uint8_t* const memory = dynamicSharedMemory();
  letNextKernelStart();
  const typename S::Block block(op, spans[blockIdx.y], blockIdx.x);
  if (block.empty()) return;
  const int warp = threadIdx.x / kWarp, myKey = warp * kWarpKeys + threadIdx.x % kWarpKeys;
  const int warpRow = warp * S::kTiles * kQueryTileRows;
  const uint32_t keys = sharedAddress(memory) + S::kQueryBytes, values = keys + kKeys * Rows::kPitch;
  const auto* cache = static_cast<const uint8_t*>(op.cache.data);
  uint32_t cacheRow = block.cacheRowOf(*step, block.firstKey() + myKey);
  const auto copy = [&](uint32_t target, const uint8_t* source) {
    Rows::template copyRows<kWarpKeys>(target + warp * kWarpKeys * Rows::kPitch, source, cacheRow);
  };
  awaitEarlierKernels();
  copy(keys, cache);

#pragma unroll 8
  for (int index = threadIdx.x * 8; index < S::kRows * kHeadSize; index += kThreads * 8) {
    const int row = index / kHeadSize, dimension = index % kHeadSize;
    auto pairs = loadRun<4>(reinterpret_cast<const uint32_t*>(block.query(row) + dimension));
    if constexpr (Rows::kWidened) {
      for (int i = 0; i < 4; i++) pairs[i] = multiplyPairs(pairs[i], packPair(kPartnerBoost, kPartnerBoost));
    }
    QueryRows<kHeadSize, Cached>::store(memory, row, dimension, pairs);
  }

  FlashWarp<kHeadSize, Cached, S::kTiles, kKeys> flash;
  for (int key = block.firstKey(); key <= block.lastKey(); key += kKeys) {
    awaitAllCopies();
    __syncthreads();
    copy(values, cache + op.blockSize * Rows::kRowBytes);
    cacheRow = block.cacheRowOf(*step, key + kKeys + myKey);
    flash.score(sharedAddress(memory) + warpRow * Rows::kQueryPitch, keys);
    awaitAllCopies();
    __syncthreads();
    if (key + kKeys <= block.lastKey()) copy(keys, cache);
#pragma unroll
    for (int tile = 0; tile < S::kTiles; tile++) block.mask(flash.tiles[tile], warpRow + tile * kQueryTileRows, key);
    flash.accumulate(op, values);
  }
#pragma unroll
  for (int tile = 0; tile < S::kTiles; tile++) block.write(flash.tiles[tile], warpRow + tile * kQueryTileRows);
}

}  // namespace

Launch compileGenericPrefill(Context& context, const AttentionOp& op) {
  return withHeadType(op, [&]<int kHeadSize, typename Cached>() -> Launch {
    using S = Shape<kHeadSize, Cached>;
    const auto kernel = context.load(genericPrefill<kHeadSize, Cached>);
    return [=, &context](const StepShape& shape) {
      context.launch(kernel, {dim3(S::Block::countPerSpan(op), shape.prefillCount), kThreads, S::kSharedBytes}, op,
                     context.step, context.plan->work() + shape.decodeCount);
    };
  });
}

}  // namespace octavo::cuda
