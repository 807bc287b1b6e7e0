// Attention for sequences with many new tokens, on Hopper's wgmma.
//
// Blocks are persistent. One warpgroup gathers pages into swizzled tiles, widening an f8 cache on the way. Two
// more attend to them.
#include "core/ops/attention.h"
#include "cuda/attention/query_block.cuh"
#include "cuda/attention/warpgroup_flash.cuh"

namespace octavo::cuda {
namespace {

using namespace warpgroup_flash;

// The widest head's sums leave registers, and its queries shared memory, for fewer keys.
template <int kHeadSize>
constexpr int kKeys = kHeadSize > 128 ? 64 : 128;
template <int kHeadSize>
constexpr int kStages = kHeadSize > 128 ? 2 : 3;

template <int kHeadSize>
using Block = QueryBlock<kRows, kKeys<kHeadSize>>;

struct Parameters {
  AttentionOp op;
  const Step* step;
  const AttentionWork* spans;
  int blocksPerSpan, blockCount;
};

template <int kHeadSize>
using Shared = Tiles<kHeadSize, kHeadSize, kKeys<kHeadSize>, kStages<kHeadSize>>;

// Work is sorted longest first, so blocks take it in a snake's order to end together.
template <int kHeadSize, typename Visit>
__device__ void forEachBlock(const Parameters& parameters, Visit visit) {
  for (int first = 0, lap = 0; first < parameters.blockCount; first += gridDim.x, lap++) {
    const int index = first + (lap % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index >= parameters.blockCount) return;
    const Block<kHeadSize> block(parameters.op, parameters.spans[index / parameters.blocksPerSpan],
                                 parameters.blocksPerSpan - 1 - index % parameters.blocksPerSpan);
    if (!block.empty()) visit(block);
  }
}

// Each warp of the producer gathers a quarter of a tile's rows, in turns of four. A lane moves eight dimensions of
// each slab. Rows of the cache are kPermuted.
template <int kHeadSize, int kHeads, typename Stored, bool kPermuted>
struct RowSources {
  static constexpr int kWarpRows = kHeads / 4, kTurns = kWarpRows / 4;
  const Stored* rows[kTurns];

  __device__ static int laneRow() { return firstWarpRow() + threadIdx.x % kWarpRows; }

  // Each lane passes where its laneRow() starts, in units of `unit` elements.
  __device__ RowSources(const Stored* base, uint32_t start, uint32_t unit) {
#pragma unroll
    for (int turn = 0; turn < kTurns; turn++) {
      const int row = 4 * turn + threadIdx.x % kWarp / 8;
      rows[turn] = base + place(row, threadIdx.x % 8 * 8) + size_t{unit} * __shfl_sync(kAllLanes, start, row);
    }
  }

  __device__ void gather(int offset, HeadTile<kHeadSize, kHeads>& tile, Handover& handover, int parity) const {
    constexpr int kSlabs = kHeadSize / kSlabColumns, kMoves = kTurns * kSlabs;
    const int firstRow = firstWarpRow() + threadIdx.x % kWarp / 8;
    uint8_t* const firstTargets[] = {tile.at(firstRow, threadIdx.x % 8 * 8),
                                     tile.at(firstRow + 4, threadIdx.x % 8 * 8)};
    // The rows of a turn have their slabs in the same order.
    const auto sourceOf = [&](int move) {
      const int turn = move / kSlabs;
      return rows[turn] + offset + (place(4 * turn, move % kSlabs * kSlabColumns) - place(4 * turn, 0));
    };
    const auto targetOf = [&](int move) {
      return firstTargets[move / kSlabs % 2] + move / kSlabs / 2 * 8 * kTileRowBytes +
             move % kSlabs * kHeads * kTileRowBytes;
    };
    if constexpr (sizeof(Stored) == 2) {
      handover.empty.wait(parity ^ 1);
#pragma unroll
      for (int move = 0; move < kMoves; move++) copyOrZero(sharedAddress(targetOf(move)), sourceOf(move));
      handover.full.arriveWhenCopiesLand();
    } else {
      uint2 codes[kMoves];
#pragma unroll
      for (int move = 0; move < kMoves; move++) codes[move] = *reinterpret_cast<const uint2*>(sourceOf(move));
      handover.empty.wait(parity ^ 1);
#pragma unroll
      for (int move = 0; move < kMoves; move++) {
        const auto [low, high] = codes[move];
        *reinterpret_cast<uint4*>(targetOf(move)) = {unshrink(widenPair<0, 1>(low)), unshrink(widenPair<2, 3>(low)),
                                                     unshrink(widenPair<0, 1>(high)), unshrink(widenPair<2, 3>(high))};
      }
      exposeToAsyncUnits();
      handover.full.arrive();
    }
  }

 private:
  __device__ static int firstWarpRow() { return threadIdx.x % kWarpgroup / kWarp * kWarpRows; }
  __device__ static int place(int row, int dimension) {
    return kPermuted ? CacheRow<kHeadSize, Stored>::place(row, dimension * sizeof(Stored)) / sizeof(Stored) : dimension;
  }
};

template <int kHeadSize, typename Cached>
__device__ void produce(const Parameters& parameters, Shared<kHeadSize>& shared) {
  const AttentionOp& op = parameters.op;
  const auto* cache = static_cast<const Cached*>(op.cache.data);
  const bf16* queries = op.qkv.row<bf16>(0);
  constexpr int kRound = kKeys<kHeadSize>;
  using CacheSources = RowSources<kHeadSize, kRound, Cached, true>;
  using QuerySources = RowSources<kHeadSize, kRows, bf16, false>;
  const int myRow = CacheSources::laneRow(), valueOffset = op.blockSize * kHeadSize;
  RingCursor cursor, queryCursor;
  forEachBlock<kHeadSize>(parameters, [&](const Block<kHeadSize>& block) {
    uint32_t row = block.cacheRowOf(*parameters.step, block.firstKey() + myRow);
    const bf16* query = block.query(QuerySources::laneRow());
    for (int dimension = 0; dimension < kHeadSize; dimension += kSlabColumns) prefetchToL2(query + dimension);
    if (sizeof(Cached) == 1) prefetchToL2(cache + size_t{row} * kHeadSize + valueOffset);
    for (int key = block.firstKey(); key <= block.lastKey(); key += kRound, cursor.advance(kStages<kHeadSize>)) {
      const uint32_t nextRow = block.cacheRowOf(*parameters.step, key + kRound + myRow);
      CacheSources(cache, row, kHeadSize).gather(0, shared.keys[cursor.stage], shared.key[cursor.stage], cursor.parity);
      if (key == block.firstKey()) {
        QuerySources(queries, (query - queries) / 8, 8).gather(0, shared.queries, shared.query, queryCursor.parity);
        queryCursor.advance(1);
      }
      CacheSources(cache, row, kHeadSize)
          .gather(valueOffset, shared.values[cursor.stage], shared.value[cursor.stage], cursor.parity);
      row = nextRow;
    }
  });
  awaitAllCopies();
}

template <int kHeadSize, typename Cached>
__global__ void __launch_bounds__(kConsumers + kWarpgroup, 1)
    warpgroupPrefill(const __grid_constant__ Parameters parameters) {
#if __CUDA_ARCH__ == 900

  auto& shared = *reinterpret_cast<Shared<kHeadSize>*>(dynamicSharedMemory());
  shared.initialize(kWarpgroup);
  letNextKernelStart();
  awaitEarlierKernels();
  if (uniform(threadIdx.x / kWarpgroup) == 2) {
    shrinkRegisters<72>();
    produce<kHeadSize, Cached>(parameters, shared);
  } else {
    growRegisters<216>();
    consume(shared, parameters.op.scale * parameters.op.keyScale,
            [&](auto attend) { forEachBlock<kHeadSize>(parameters, attend); });
  }
#endif
}

}  // namespace

Launch compileWarpgroupPrefill(Context& context, const AttentionOp& op) {
  return withHeadType(op, [&]<int kHeadSize, typename Cached>() -> Launch {
    if constexpr (kHeadSize % kSlabColumns != 0) {
      return nullptr;
    } else {
      const auto kernel = context.load(warpgroupPrefill<kHeadSize, Cached>);
      return [=, &context](const StepShape& shape) {
        const int perSpan = Block<kHeadSize>::countPerSpan(op), count = perSpan * shape.prefillCount;
        context.launch(
            kernel,
            {dim3(std::min(count, context.multiprocessors)), kConsumers + kWarpgroup, sizeof(Shared<kHeadSize>)},
            {op, context.step, context.plan->work() + shape.decodeCount, perSpan, count});
      };
    }
  });
}

}  // namespace octavo::cuda
