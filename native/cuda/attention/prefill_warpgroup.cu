// Attention for sequences with many new tokens, on Hopper's wgmma.
//
// Blocks are persistent. Two warpgroups attend. A third gathers pages into tiles, widening an f8 cache on the way.
// A fourth brings the queries, and may rotate them.
#include "cuda/attention/query_block.cuh"
#include "cuda/attention/warpgroup_flash.cuh"
#include "cuda/tensor_map.h"

namespace octavo::cuda {
namespace {

using namespace warpgroup_flash;

static_assert(kRows == kPrefillQueries);
constexpr int kThreads = kConsumers + 2 * kWarpgroup;
constexpr int kWarps = kWarpgroup / kWarp;
constexpr int kChunkSize = kChunkBytes / sizeof(bf16);

struct Parameters {
  CUtensorMap cache;
  Prefill prefill;
  int blockCount;
};

// The widest head's sums leave registers, and its queries shared memory, for fewer keys.
template <int kSize, typename Element>
struct Shape {
  using Cached = Element;
  static constexpr int kHeadSize = kSize;
  static constexpr bool kWide = kHeadSize > kWidestHeadRotatedLate, kWidened = sizeof(Cached) == 1;
  static constexpr int kKeys = kWide ? 64 : 128, kStages = kHeadSize < 128 ? 4 : 2, kQueryStages = kWide ? 1 : 2;
  static constexpr int kBoxBytes = std::min<int>(kHeadSize * sizeof(Cached), kTileRowBytes);

  struct Shared : Tiles<QueryBlock, kHeadSize, kHeadSize, kKeys, kStages, kQueryStages> {
    NormWeights<kHeadSize> weights;
    Barrier landed[kWarps][2];
  };
};

// Work is sorted longest first, so blocks take it in a snake's order to end together.
__device__ void forEachBlock(const Parameters& parameters, auto visit) {
  const unsigned kvHeads = parameters.prefill.op.kvHeads;
#pragma unroll 1
  for (int lap = 0;; lap++) {
    const unsigned index = lap * gridDim.x + (lap % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index >= parameters.blockCount) return;
    const QueryBlock block(parameters.prefill, index / kvHeads, index % kvHeads);
    if (!block.empty()) visit(block);
  }
}

// Each warp gathers a quarter of a tile's rows, by runs of a page. The cache's permutation is the swizzle of a tile.
// Codes of f8 land in the warp's first slabs, and are widened in place.
template <typename S>
class KeyFeeder {
  using Row = CacheRow<S::kHeadSize, typename S::Cached>;
  using Tile = HeadTile<S::kHeadSize, S::kKeys>;
  static constexpr int kWarpRows = S::kKeys / kWarps, kSlabs = ceilDivide(Row::kBytes, kTileRowBytes);
  static constexpr int kBatchRows = 16;  // that are widened at once

  // Keys or values.
  struct Stream {
    Tile* tiles;
    Handover* handovers;
    Barrier& landed;
    RingCursor cursor;
    int landedParity = 0;
  };

 public:
  static constexpr int kArrivals = S::kWidened ? kWarpgroup : kWarps;

  __device__ explicit KeyFeeder(const Parameters& parameters) : parameters_(parameters), op_(parameters.prefill.op) {}

  // Values go a tile behind their keys, which is the order in which stages come free.
  __device__ void run(S::Shared& shared) const {
    Stream keys{shared.keys, shared.key, shared.landed[warp_][0]},
        values{shared.values, shared.value, shared.landed[warp_][1]};
    uint32_t valueRow = 0;  // no value has this one
    forEachBlock(parameters_, [&](const QueryBlock& block) {
      const auto rowAt = [&](int key) {
        return block.cacheRowOf(parameters_.prefill, key + warp_ * kWarpRows + lane_);
      };
      uint32_t row = rowAt(block.firstKey);
#pragma unroll 1
      for (int key = block.firstKey; key < block.endKey; key += S::kKeys) {
        const uint32_t nextRow = rowAt(key + S::kKeys);
        request(keys, row);
        if (valueRow != 0) request(values, valueRow);
        finish(keys);
        if (valueRow != 0) finish(values);
        valueRow = row + op_.blockSize, row = nextRow;
      }
    });
    if (valueRow != 0) request(values, valueRow), finish(values);
  }

 private:
  // Each lane passes its row of the cache.
  __device__ void request(Stream& stream, uint32_t row) const {
    Handover& handover = stream.handovers[stream.cursor.stage];
    Barrier& landed = S::kWidened ? stream.landed : handover.full;
    const int run = pageRunOf(op_);
    handover.empty.wait(stream.cursor.parity ^ 1);
    if (lane_ == 0) landed.arriveExpecting(kWarpRows * Row::kBytes);
    __syncwarp();
    if (lane_ >= kWarpRows || (lane_ & (run - 1)) != 0) return;
    const uint32_t target = sharedAddress(stream.tiles + stream.cursor.stage) +
                            (warp_ * kWarpRows + lane_ - lane_ % kBatchRows) * kTileRowBytes +
                            lane_ % kBatchRows * S::kBoxBytes;
#pragma unroll
    for (int slab = 0; slab < kSlabs; slab++) {
      copyBox(target + slab * Tile::kSlabBytes, &parameters_.cache, slab * kTileRowBytes, row & -run, landed,
              cachePolicy(false));
    }
  }

  __device__ void finish(Stream& stream) const {
    if constexpr (S::kWidened) {
      stream.landed.wait(stream.landedParity);
      stream.landedParity ^= 1;
#pragma unroll
      for (int row = 0; row < kWarpRows; row += kBatchRows) {
        widen(stream.tiles[stream.cursor.stage].at(warp_ * kWarpRows + row, 0));
      }
      exposeToAsyncUnits();
      stream.handovers[stream.cursor.stage].full.arrive();
    }
    stream.cursor.advance(S::kStages);
  }

  __device__ void widen(uint8_t* batch) const {
    constexpr int kTurnBytes = kWarp * sizeof(uint2), kTurns = kBatchRows * S::kBoxBytes / kTurnBytes;
    // Both permutations are XORs, so the lane's share of an offset is one too.
    const auto offsetOf = [](unsigned slab, unsigned byte) {
      const unsigned row = byte / S::kBoxBytes;
      return Tile::offsetOf(row, Row::place(row, slab * S::kBoxBytes + byte % S::kBoxBytes));
    };
    uint32_t laneOffset = offsetOf(0, lane_ * sizeof(uint2));
    asm volatile("" : "+r"(laneOffset));  // or every offset would be kept in a register
#pragma unroll
    for (int slab = kSlabs - 1; slab >= 0; slab--) {  // a slab's halves overwrite the codes of no earlier one
      uint2 codes[kTurns];
#pragma unroll
      for (int turn = 0; turn < kTurns; turn++) {
        codes[turn] = reinterpret_cast<const uint2*>(batch + slab * Tile::kSlabBytes + turn * kTurnBytes)[lane_];
      }
      __syncwarp();
#pragma unroll
      for (int turn = 0; turn < kTurns; turn++) {
        uint4 halves;
        Operands<f8>::widen<1>(codes[turn].x, halves.x, halves.y);
        Operands<f8>::widen<1>(codes[turn].y, halves.z, halves.w);
        *reinterpret_cast<uint4*>(batch + (laneOffset ^ offsetOf(slab, turn * kTurnBytes))) = halves;
      }
    }
  }

  const Parameters& parameters_;
  const AttentionOp& op_;
  const unsigned warp_ = uniform(threadIdx.x / kWarp % kWarps), lane_ = threadIdx.x % kWarp;
};

// Eight lanes copy a query, and then work on it in place.
template <typename S>
class QueryFeeder {
  using Share = HeadShare<S::kHeadSize>;
  using Tile = HeadTile<S::kHeadSize, kRows>;
  using Math = Operands<typename S::Cached>;
  static constexpr int kTurns = kRows * Share::kLanes / kWarpgroup;

 public:
  __device__ QueryFeeder(const Prefill& prefill, S::Shared& shared) : prefill_(prefill), shared_(shared) {}

  __device__ void feed(const QueryBlock& block) {
    Tile& tile = shared_.queries[index_ % S::kQueryStages];
    if (S::kQueryStages == 1) {
      const bf16* const source = block.source(prefill_.op, threadIdx.x % kWarpgroup);
      for (int dimension = 0; dimension < S::kHeadSize; dimension += kSlabColumns) prefetchToL2(source + dimension);
    }
    const bool rotates = !S::kWide && prefill_.rotations && !block.shared;
    post(block, [&] {
      forEachQuery([&](int query) {
        const bf16* const source = block.source(prefill_.op, query);
        forEachChunk([&](int dimension) { copyOrZero(sharedAddress(tile.at(query, dimension)), source + dimension); });
      });
      awaitAllCopies();
      __syncwarp();
      if (rotates) {
        forEachQuery([&](int query) { rotate(tile, query, rotationOf(block, query)); });
      } else if (S::kWidened) {
        forEachQuery([&](int query) { forEachChunk([&](int dimension) { convert(tile.at(query, dimension)); }); });
      }
      exposeToAsyncUnits();
    });
  }

  __device__ void end() {
    post({}, [] {});
  }

 private:
  __device__ void post(const QueryBlock& block, auto fill) {
    Handover& handover = shared_.queryHandover(index_);
    handover.empty.wait(shared_.queryParity(index_) ^ 1);
    if (threadIdx.x % kWarpgroup == 0) shared_.work(index_) = block;
    fill();
    handover.full.arrive();
    index_++;
  }

  __device__ static void forEachQuery(auto visit) {
#pragma unroll 1
    for (int turn = 0; turn < kTurns; turn++) visit(threadIdx.x % kWarpgroup / Share::kLanes * kTurns + turn);
  }

  __device__ static void forEachChunk(auto visit) {
#pragma unroll
    for (int slab = 0; slab < S::kHeadSize; slab += kSlabColumns)
      visit(slab + threadIdx.x % Share::kLanes * kChunkSize);
  }

  __device__ const Rotation<S::kHeadSize>& rotationOf(const QueryBlock& block, int query) const {
    return static_cast<const Rotation<S::kHeadSize>*>(prefill_.rotations)[block.rowOf(query)];
  }

  __device__ void rotate(Tile& tile, int query, const Rotation<S::kHeadSize>& rotation) const {
    const AttentionOp& op = prefill_.op;
    Share share(Share::gather(op, [&](int dimension) { return tile.at(query, dimension); }));
    share.transform(op, HeadKind::query, shared_.weights, rotation);
    share.template forEachQueryRun<Math>(op, [&]<typename Pairs>(int dimension, const Pairs& pairs) {
      *reinterpret_cast<Pairs*>(tile.at(query, dimension)) = pairs;
    });
  }

  __device__ static void convert(uint8_t* chunk) {
    auto pairs = loadRun<4>(reinterpret_cast<uint32_t*>(chunk));
#pragma unroll
    for (int i = 0; i < 4; i++) pairs[i] = Math::fromBf16(pairs[i]);
    *reinterpret_cast<Run<uint32_t, 4>*>(chunk) = pairs;
  }

  const Prefill& prefill_;
  S::Shared& shared_;
  unsigned index_ = 0;
};

template <typename S>
__global__ void __launch_bounds__(kThreads, 1) warpgroupPrefill(const __grid_constant__ Parameters parameters) {
#if __CUDA_ARCH__ == 900
  const AttentionOp& op = parameters.prefill.op;
  auto& shared = *reinterpret_cast<S::Shared*>(dynamicSharedMemory());
  letNextKernelStart();
  shared.weights.fill(op, kThreads);
  if (threadIdx.x / (2 * kWarps) == 4) shared.landed[0][threadIdx.x % (2 * kWarps)].initialize(1);
  shared.initialize(kWarpgroup, KeyFeeder<S>::kArrivals);
  awaitEarlierKernels();
  const int role = uniform(threadIdx.x / kWarpgroup);
  if (role < 2) {
    growRegisters<S::kWide ? 208 : 200>();
    consume<typename S::Cached>(shared, parameters.prefill, op.scale * op.keyScale);
  } else if (role == 2) {
    shrinkRegisters<56>();
    KeyFeeder<S>(parameters).run(shared);
  } else {
    shrinkRegisters<S::kWide ? 40 : 56>();
    QueryFeeder<S> feeder(parameters.prefill, shared);
    forEachBlock(parameters, [&](const QueryBlock& block) { feeder.feed(block); });
    feeder.end();
  }
#endif
}

}  // namespace

PrefillLaunch compileWarpgroupPrefill(Context& context, const AttentionOp& op) {
  return withHeadType(op, [&]<int kHeadSize, typename Cached>() -> PrefillLaunch {
    if constexpr (kHeadSize % kSlabColumns != 0) {
      return nullptr;
    } else {
      using S = Shape<kHeadSize, Cached>;
      if (op.blockSize * S::kBoxBytes < kTileRowBytes) return nullptr;
      const auto kernel = context.load(warpgroupPrefill<S>);
      constexpr size_t rowBytes = kHeadSize * sizeof(Cached);
      const CUtensorMap cache =
          makeTensorMap(op.cache.data, CU_TENSOR_MAP_DATA_TYPE_UINT8,
                        {rowBytes, size_t(op.cache.rows) * op.cache.columns / kHeadSize}, rowBytes,
                        {S::kBoxBytes, size_t(pageRunOf(op))}, CU_TENSOR_MAP_SWIZZLE_NONE);
      return [=, &context](const Prefill& prefill, int count) {
        const int blocks = count * prefill.op.kvHeads;
        context.launch(kernel, {dim3(std::min(blocks, context.multiprocessors)), kThreads, sizeof(typename S::Shared)},
                       {cache, prefill, blocks});
      };
    }
  });
}

}  // namespace octavo::cuda
