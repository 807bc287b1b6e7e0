// Attention for sequences with many new tokens, on any card from Ampere on.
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
  static_assert(kSharedBytes >= kWarps * sizeof(RowWriter));
};

// Values load while scores are computed, and keys while values are summed.
template <int kHeadSize, typename Cached>
__global__ void __launch_bounds__(kThreads) genericPrefill(const __grid_constant__ Prefill prefill) {
  const AttentionOp& op = prefill.op;
  using S = Shape<kHeadSize, Cached>;
  using Rows = S::Rows;
  uint8_t* const memory = dynamicSharedMemory();
  letNextKernelStart();
  constexpr int kShares = kPrefillQueries / S::kRows;
  const QueryBlock block(prefill, blockIdx.x / kShares / op.kvHeads, blockIdx.x / kShares % op.kvHeads);
  const int firstQuery = blockIdx.x % kShares * S::kRows;
  if (block.empty() || firstQuery >= block.queries) return;
  const int warp = threadIdx.x / kWarp, myKey = warp * kWarpKeys + threadIdx.x % kWarpKeys;
  const int warpRow = warp * S::kTiles * kQueryTileRows;
  const uint32_t keys = sharedAddress(memory) + S::kQueryBytes, values = keys + kKeys * Rows::kPitch;
  const auto* cache = static_cast<const uint8_t*>(op.cache.data);
  uint32_t cacheRow = block.cacheRowOf(prefill, block.firstKey + myKey);
  const auto copy = [&](uint32_t target, const uint8_t* source) {
    Rows::template copyRows<kWarpKeys>(target + warp * kWarpKeys * Rows::kPitch, source, cacheRow);
  };
  awaitEarlierKernels();
  copy(keys, cache);

#pragma unroll 8
  for (int index = threadIdx.x * 8; index < S::kRows * kHeadSize; index += kThreads * 8) {
    const int row = index / kHeadSize, dimension = index % kHeadSize;
    auto pairs = loadRun<4>(reinterpret_cast<const uint32_t*>(block.source(op, firstQuery + row) + dimension));
    for (int i = 0; i < 4; i++) pairs[i] = Operands<Cached>::fromBf16(pairs[i]);
    QueryRows<kHeadSize, Cached>::store(memory, row, dimension, pairs);
  }

  FlashWarp<kHeadSize, Cached, S::kTiles, kKeys> flash;
  for (int key = block.firstKey; key < block.endKey; key += kKeys) {
    awaitAllCopies();
    __syncthreads();
    copy(values, cache + op.blockSize * Rows::kRowBytes);
    cacheRow = block.cacheRowOf(prefill, key + kKeys + myKey);
    flash.score(sharedAddress(memory) + warpRow * Rows::kQueryPitch, keys);
    awaitAllCopies();
    __syncthreads();
    if (key + kKeys < block.endKey) copy(keys, cache);
#pragma unroll
    for (int tile = 0; tile < S::kTiles; tile++) {
      if (block.hidesSome(key, kKeys))
        block.mask(prefill, flash.tiles[tile], firstQuery + warpRow + tile * kQueryTileRows, key);
    }
    flash.accumulate(op, values);
  }
  __syncthreads();
#pragma unroll
  for (int tile = 0; tile < S::kTiles; tile++) {
    block.write(prefill, flash.tiles[tile], flash.tiles[tile].takeTotals(),
                firstQuery + warpRow + tile * kQueryTileRows, reinterpret_cast<RowWriter*>(memory)[warp]);
  }
}

}  // namespace

PrefillLaunch compileGenericPrefill(Context& context, const AttentionOp& op) {
  return withHeadType(op, [&]<int kHeadSize, typename Cached>() -> PrefillLaunch {
    using S = Shape<kHeadSize, Cached>;
    const auto kernel = context.load(genericPrefill<kHeadSize, Cached>);
    return [&context, kernel](const Prefill& prefill, int count) {
      const dim3 blocks(count * prefill.op.kvHeads * (kPrefillQueries / S::kRows));
      context.launch(kernel, {blocks, kThreads, S::kSharedBytes}, prefill);
    };
  });
}

}  // namespace octavo::cuda
