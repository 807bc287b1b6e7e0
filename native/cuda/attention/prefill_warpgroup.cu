// Attention for sequences with several new tokens, on Hopper's wgmma.
//
// Blocks are persistent. One warpgroup gathers pages into swizzled tiles, widening an f8 cache on the way. Two
// more take 64 query rows each, and take turns on the tensor cores, so that one's softmax hides behind the
// other's products.
#include "cuda/attention/query_block.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/matrix_layout.cuh"
#include "cuda/wgmma.cuh"

namespace octavo::cuda {
namespace {

constexpr int kConsumers = 2 * kWarpgroup;
constexpr int kRows = 2 * kWarpgroupRows;  // of queries, and also of keys
constexpr int kStages = 2;
constexpr int kSlabColumns = kTileRowBytes / sizeof(bf16);
constexpr int kSlabBytes = kRows * kTileRowBytes;

using Block = QueryBlock<kRows, kRows>;

struct Parameters {
  AttentionOp op;
  const Step* step;
  const AttentionWork* spans;
  int blocksPerSpan, blockCount;
};

// kRows heads, as slabs of kSlabColumns dimensions.
template <int kHeadSize>
struct HeadTile {
  uint8_t bytes[kHeadSize / kSlabColumns * kSlabBytes];

  __device__ uint8_t* at(int row, int dimension) {
    return bytes + dimension / kSlabColumns * kSlabBytes + offsetInTile(row, dimension % kSlabColumns * sizeof(bf16));
  }
  __device__ uint64_t operand(int firstRow, int dimension) {
    return describeOperand(sharedAddress(bytes) + firstRow * kTileRowBytes) +
           (dimension / kSlabColumns * kSlabBytes + dimension % kSlabColumns * sizeof(bf16)) / 16;
  }
};

struct Handover {
  Barrier full, empty;

  __device__ void acquire(int parity) {
    full.wait(parity);
    exposeToProducts();
  }
  __device__ void release() {
    if (threadIdx.x % kWarp == 0) empty.arrive();
  }
};

template <int kHeadSize>
struct Shared {
  HeadTile<kHeadSize> queries, keys[kStages], values[kStages];
  Handover query, key[kStages], value[kStages];
};

// Work is sorted longest first, so blocks take it in a snake's order to end together.
template <typename Visit>
__device__ void forEachBlock(const Parameters& parameters, Visit visit) {
  for (int first = 0, lap = 0; first < parameters.blockCount; first += gridDim.x, lap++) {
    const int index = first + (lap % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index >= parameters.blockCount) return;
    const Block block(parameters.op, parameters.spans[index / parameters.blocksPerSpan],
                      parameters.blocksPerSpan - 1 - index % parameters.blocksPerSpan);
    if (!block.empty()) visit(block);
  }
}

// Each warp gathers 32 rows. Lane l passes where its row starts, in units of `rowElements`, or kAbsentRow.
template <int kHeadSize, typename Stored>
__device__ void gather(HeadTile<kHeadSize>& tile, Handover& handover, int parity, const Stored* source, uint32_t laneRow,
                       int rowElements) {
  constexpr int kChunkColumns = kChunkBytes / sizeof(Stored), kChunks = kHeadSize / kChunkColumns;
  const int lane = threadIdx.x % kWarp, firstRow = threadIdx.x % kWarpgroup - lane;
  const int dimension = lane % kChunks * kChunkColumns;
  const auto rowOf = [&](int turn) { return (turn * kWarp + lane) / kChunks; };
  const auto sourceOf = [&](int turn) -> const Stored* {
    const uint32_t row = __shfl_sync(kAllLanes, laneRow, rowOf(turn));
    return row == kAbsentRow ? nullptr : source + size_t(row) * rowElements + dimension;
  };
  if constexpr (sizeof(Stored) == 2) {
    handover.empty.wait(parity ^ 1);
#pragma unroll
    for (int turn = 0; turn < kChunks; turn++) {
      const Stored* chunk = sourceOf(turn);
      copyOrZero(sharedAddress(tile.at(firstRow + rowOf(turn), dimension)), chunk ? chunk : source, chunk);
    }
    handover.full.arriveWhenCopiesLand();
  } else {
    Run<uint32_t, 4> codes[kChunks] = {};
#pragma unroll
    for (int turn = 0; turn < kChunks; turn++) {
      if (const Stored* chunk = sourceOf(turn)) codes[turn] = loadRun<4>(reinterpret_cast<const uint32_t*>(chunk));
    }
    handover.empty.wait(parity ^ 1);
#pragma unroll
    for (int i = 0; i < 2 * kChunks; i++) {
      const uint32_t low = codes[i / 2][i % 2 * 2], high = codes[i / 2][i % 2 * 2 + 1];
      *reinterpret_cast<uint4*>(tile.at(firstRow + rowOf(i / 2), dimension + i % 2 * 8)) = {
          unshrink(widenPair<0, 1>(low)), unshrink(widenPair<2, 3>(low)), unshrink(widenPair<0, 1>(high)),
          unshrink(widenPair<2, 3>(high))};
    }
    exposeToProducts();
    handover.full.arrive();
  }
}

template <int kHeadSize, typename Cached>
__device__ void produce(const Parameters& parameters, Shared<kHeadSize>& shared) {
  const AttentionOp& op = parameters.op;
  const auto* keys = static_cast<const Cached*>(op.cache.data);
  const bf16* queries = op.qkv.row<bf16>(0);
  const int myRow = threadIdx.x % kWarpgroup;
  RingCursor cursor, queryCursor;
  forEachBlock(parameters, [&](const Block& block) {
    uint32_t nextRow = block.cacheRowOf(*parameters.step, block.firstKey() + myRow);
    gather(shared.queries, shared.query, queryCursor.parity, queries, (block.query(myRow) - queries) / 8, 8);
    queryCursor.advance(1);
    for (int key = block.firstKey(); key <= block.lastKey(); key += kRows, cursor.advance(kStages)) {
      const uint32_t row = nextRow;
      nextRow = block.cacheRowOf(*parameters.step, key + kRows + myRow);
      gather(shared.keys[cursor.stage], shared.key[cursor.stage], cursor.parity, keys, row, kHeadSize);
      gather(shared.values[cursor.stage], shared.value[cursor.stage], cursor.parity, keys + op.blockSize * kHeadSize, row, kHeadSize);
    }
  });
  awaitAllCopies();
}

// Each turn starts the scores of some keys together with the sums over the keys before them.
template <int kHeadSize>
__device__ void consume(const Parameters& parameters, Shared<kHeadSize>& shared) {
  const int group = threadIdx.x / kWarpgroup, warpRow = threadIdx.x / kWarp * kQueryTileRows;
  const auto takeTurn = [&] { syncThreads(1 + group, kConsumers); };
  const auto passTurn = [&] { arriveAt(2 - group, kConsumers); };
  if (group == 1) passTurn();
  RingCursor keyCursor, valueCursor, queryCursor;
  forEachBlock(parameters, [&](const Block& block) {
    Softmax<kHeadSize, kRows, false> softmax;
    auto& scores = reinterpret_cast<float(&)[kRows / 2]>(softmax.scores);
    auto& sums = reinterpret_cast<float(&)[kHeadSize / 2]>(softmax.sums);
    uint32_t weights[kRows / 16][4];

    const auto startScores = [&] {
      shared.key[keyCursor.stage].acquire(keyCursor.parity);
      takeTurn();
      beginProducts();
#pragma unroll
      for (int dimension = 0; dimension < kHeadSize; dimension += 16) {
        multiplyAsync<bf16>(scores, shared.queries.operand(group * kWarpgroupRows, dimension),
                            shared.keys[keyCursor.stage].operand(0, dimension), dimension > 0);
      }
      commitProducts();
    };
    const auto endScores = [&](int key) {
      pin(scores);
      shared.key[keyCursor.stage].release();
      keyCursor.advance(kStages);
      if (key + kRows > block.lastKey()) shared.query.release();
      block.mask(softmax, warpRow, key);
      return softmax.exponentiate(parameters.op);
    };
    const auto packWeights = [&] {
#pragma unroll
      for (int key = 0; key < kRows; key += 16) softmax.weights(key, weights[key / 16]);
    };
    const auto startSums = [&] {
      shared.value[valueCursor.stage].acquire(valueCursor.parity);
      const uint64_t values = describeTransposedOperand(sharedAddress(&shared.values[valueCursor.stage]), kSlabBytes);
      beginProducts();
#pragma unroll
      for (int key = 0; key < kRows; key += 16) multiplyAddAsync(sums, weights[key / 16], values + key * kTileRowBytes / 16);
      commitProducts();
    };
    const auto endSums = [&] {
      awaitProducts<0>();
      pin(sums);
      shared.value[valueCursor.stage].release();
      valueCursor.advance(kStages);
    };

    shared.query.acquire(queryCursor.parity);
    queryCursor.advance(1);
    startScores();
    passTurn();
    awaitProducts<0>();
    endScores(block.firstKey());
    packWeights();
    pin(sums);
    for (int key = block.firstKey() + kRows; key <= block.lastKey(); key += kRows) {
      startScores();
      startSums();
      passTurn();
      awaitProducts<1>();
      const float2 decay = endScores(key);
      pin(scores);
      endSums();
      softmax.rescale(decay);
      packWeights();
      pin(sums);
    }
    startSums();
    endSums();
    block.write(softmax, warpRow);
  });
  if (group == 0) takeTurn();
}

template <int kHeadSize, typename Cached>
__global__ void __launch_bounds__(kConsumers + kWarpgroup, 1) warpgroupPrefill(const __grid_constant__ Parameters parameters) {
#if __CUDA_ARCH__ == 900
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kHeadSize>*>(memory);
  if (threadIdx.x < 1 + 2 * kStages) {
    Handover& handover = (&shared.query)[threadIdx.x];
    handover.full.initialize(kWarpgroup);
    handover.empty.initialize(kConsumers / kWarp);
  }
  __syncthreads();
  letNextKernelStart();
  awaitEarlierKernels();
  if (threadIdx.x >= kConsumers) {
    shrinkRegisters<72>();
    produce<kHeadSize, Cached>(parameters, shared);
  } else {
    growRegisters<216>();
    consume(parameters, shared);
  }
#endif
}

}  // namespace

Launch compileWarpgroupPrefill(Context& context, const AttentionOp& op) {
  return withHeadType(op, [&]<int kHeadSize, typename Cached>() -> Launch {
    if constexpr (kHeadSize != 64 && kHeadSize != 128) {
      return nullptr;
    } else {
      if (getenv("TUNE_GENERIC_PREFILL")) return nullptr;  // TUNING
      const auto kernel = context.load(warpgroupPrefill<kHeadSize, Cached>);
      return [=, &context](const StepShape& shape) {
        const int perSpan = Block::countPerSpan(op), count = perSpan * shape.prefillCount;
        context.launch(kernel, {dim3(std::min(count, context.multiprocessors)), kConsumers + kWarpgroup, sizeof(Shared<kHeadSize>)},
                       {op, context.step, context.plan->work() + shape.decodeCount, perSpan, count});
      };
    }
  });
}

}  // namespace octavo::cuda
