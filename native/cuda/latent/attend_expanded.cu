// Causal attention to expanded keys and values, on Hopper's wgmma.
//
// Blocks are persistent, and take tiles of one head's queries from a counter. One thread feeds the copy engine, and two
// warpgroups take 64 queries each and take turns on the tensor cores.
#include <algorithm>

#include "cuda/attention/softmax.cuh"
#include "cuda/latent/expanded.h"
#include "cuda/tensor_map.h"
#include "cuda/wgmma.cuh"

namespace octavo::cuda::latent {
namespace {

constexpr int kConsumers = 2 * kWarpgroup;
constexpr int kStages = 2;
constexpr int kSlabColumns = kTileRowBytes / sizeof(bf16);
constexpr int kSlabBytes = kExpandedTile * kTileRowBytes;
// Work goes through this many heads at a time, so that the blocks that run together share keys through L2.
constexpr int kSectionHeads = 16;

struct Parameters {
  CUtensorMap queries, tokens, expanded;
  ExpandedPass pass;
  Tensor output;
  float scale;
  int tiles;        // of one head's queries, over all sequences
  unsigned* taken;  // zero between launches
};

struct Work {
  int row, rows;  // none when all work is done
  int position, head, firstKey;

  __device__ int lastKey() const { return position + rows - 1; }
};

template <int kColumns>
struct Tile {
  uint8_t slabs[kColumns / kSlabColumns][kSlabBytes];

  __device__ Operand operand(int firstRow, int column) const {
    return Operand(sharedAddress(slabs) + firstRow * kTileRowBytes) +
           (column / kSlabColumns * kSlabBytes + column % kSlabColumns * sizeof(bf16));
  }
};

struct Handover {
  Barrier full, empty;

  __device__ void release() {
    if (threadIdx.x % kWarp == 0) empty.arrive();
  }
};

struct Shared {
  Tile<kQuerySize> queries, keys[kStages];
  Tile<kValueSize> values[kStages];
  Handover query, key[kStages], value[kStages];
  Work work;  // comes with the queries
};

// Within a section, the longest first.
__device__ Work takeWork(const Parameters& parameters) {
  const ExpandedPass& pass = parameters.pass;
  const int count = parameters.tiles * pass.heads;
  int index = atomicInc(parameters.taken, count + gridDim.x - 1);
  if (index >= count) return {};
  const int firstHead = index / (parameters.tiles * kSectionHeads) * kSectionHeads;
  const int heads = min(kSectionHeads, pass.heads - firstHead);
  index -= firstHead * parameters.tiles;
  int tile = index / heads;
  const ExpandedSequence* sequence = pass.sequences;
  for (int tiles; tile >= (tiles = ceilDivide(sequence->rows, kExpandedTile)); sequence++) tile -= tiles;
  const int done = (ceilDivide(sequence->rows, kExpandedTile) - 1 - tile) * kExpandedTile;
  return {sequence->firstRow + done, min(kExpandedTile, sequence->rows - done), sequence->position + done,
          firstHead + index % heads, sequence->firstKey};
}

__device__ void produce(const Parameters& parameters, Shared& shared) {
  const auto fill = [](auto& tile, Handover& handover, int parity, auto copySlab) {
    handover.empty.wait(parity ^ 1);
    handover.full.arriveExpecting(sizeof tile);
#pragma unroll
    for (int slab = 0; slab < sizeof tile / kSlabBytes; slab++) {
      copySlab(slab * kSlabColumns, [&](const CUtensorMap& map, int column, int row) {
        copyBox(sharedAddress(tile.slabs[slab]), &map, column, row, handover.full, cachePolicy(false));
      });
    }
  };
  RingCursor cursor;
  int queryParity = 0;
  for (Work work = takeWork(parameters); work.rows > 0; work = takeWork(parameters)) {
    const int firstColumn = work.head * kExpandedSize;
    for (int key = 0; key <= work.lastKey(); key += kExpandedTile, cursor.advance(kStages)) {
      const int row = work.firstKey + key;
      fill(shared.keys[cursor.stage], shared.key[cursor.stage], cursor.parity, [&](int column, auto copy) {
        column < kKeySize ? copy(parameters.expanded, firstColumn + column, row)
                          : copy(parameters.tokens, kLatentSize, row);
      });
      if (key == 0) {
        shared.query.empty.wait(queryParity ^ 1);
        shared.work = work;
        fill(shared.queries, shared.query, queryParity, [&](int column, auto copy) {
          copy(parameters.queries, (parameters.pass.firstHead + work.head) * kQuerySize + column, work.row);
        });
        queryParity ^= 1;
      }
      fill(shared.values[cursor.stage], shared.value[cursor.stage], cursor.parity,
           [&](int column, auto copy) { copy(parameters.expanded, firstColumn + kKeySize + column, row); });
    }
  }
  shared.query.empty.wait(queryParity ^ 1);
  shared.work.rows = 0;
  shared.query.full.arrive();
}

// Each turn starts the scores of some keys together with the sums over the keys before them.
__device__ void consume(const Parameters& parameters, Shared& shared) {
  const int group = uniform(threadIdx.x / kWarpgroup);
  const int laneRow = threadIdx.x / kWarp * kQueryTileRows + threadIdx.x % kWarp / 4;
  const Turns turns(group);
  RingCursor keyCursor, valueCursor;
  for (int queryParity = 0;; queryParity ^= 1) {
    shared.query.full.wait(queryParity);
    const Work work = shared.work;
    if (work.rows == 0) return;
    Softmax<kValueSize, kExpandedTile, false> softmax;
    uint32_t weights[kExpandedTile / 16][4];

    const auto startScores = [&] {
      shared.key[keyCursor.stage].full.wait(keyCursor.parity);
      turns.take();
      beginProducts();
#pragma unroll
      for (int column = 0; column < kQuerySize; column += 16) {
        multiplyAsync<bf16>(softmax.scores, shared.queries.operand(group * kWarpgroupRows, column),
                            shared.keys[keyCursor.stage].operand(0, column), column > 0);
      }
      commitProducts();
    };
    const auto endScores = [&](int key) {
      pin(softmax.scores);
      shared.key[keyCursor.stage].release();
      keyCursor.advance(kStages);
      if (key + kExpandedTile > work.lastKey()) shared.query.release();
      if (const int last = work.position - key; last < kExpandedTile - 1) {
        softmax.mask(0, 0, last + laneRow), softmax.mask(1, 0, last + laneRow + 8);
      }
      return softmax.exponentiate(parameters.scale);
    };
    const auto packWeights = [&] {
#pragma unroll
      for (int key = 0; key < kExpandedTile; key += 16) softmax.weights(key, weights[key / 16]);
      pin(softmax.sums);
    };
    const auto startSums = [&] {
      shared.value[valueCursor.stage].full.wait(valueCursor.parity);
      const Operand values(sharedAddress(&shared.values[valueCursor.stage]), kSlabBytes);
      beginProducts();
#pragma unroll
      for (int key = 0; key < kExpandedTile; key += 16) {
        multiplyAddAsync(softmax.sums, weights[key / 16], values + key * kTileRowBytes);
      }
      commitProducts();
    };
    const auto endSums = [&] {
      // Passes at once. The assembler keeps the softmax ahead of a loop, but would move it behind the wait.
      shared.value[valueCursor.stage].full.wait(valueCursor.parity);
      awaitProducts<0>();
      pin(softmax.sums);
      shared.value[valueCursor.stage].release();
      valueCursor.advance(kStages);
    };

    startScores();
    turns.pass();
    awaitProducts<0>();
    endScores(0);
    packWeights();
    for (int key = kExpandedTile; key <= work.lastKey(); key += kExpandedTile) {
      startScores();
      startSums();
      turns.pass();
      awaitProducts<1>();
      const float2 decay = endScores(key);
      pin(softmax.scores);
      endSums();
      softmax.rescale(decay);
      packWeights();
    }
    startSums();
    endSums();
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int row = laneRow + 8 * half;
      bf16* head = parameters.output.row<bf16>(work.row + row) + (parameters.pass.firstHead + work.head) * kValueSize;
      softmax.finish(half, 1, [&](int dimension, Run<float, 2> pair) {
        if (row < work.rows) storeRun(head + dimension, pair);
      });
    }
  }
}

__global__ void __launch_bounds__(kConsumers + kWarpgroup, 1)
    expandedAttention(const __grid_constant__ Parameters parameters) {
#if __CUDA_ARCH__ == 900
  auto& shared = *reinterpret_cast<Shared*>(dynamicSharedMemory());
  if (threadIdx.x < 1 + 2 * kStages) {
    Handover& handover = (&shared.query)[threadIdx.x];
    handover.full.initialize(1);
    handover.empty.initialize(kConsumers / kWarp);
  }
  __syncthreads();
  letNextKernelStart();
  awaitEarlierKernels();
  if (uniform(threadIdx.x / kWarpgroup) == 2) {
    shrinkRegisters<40>();
    if (threadIdx.x == kConsumers) produce(parameters, shared);
  } else {
    growRegisters<232>();
    consume(parameters, shared);
  }
#endif
}

CUtensorMap mapOf(const Tensor& tensor) {
  return makeTensorMap(tensor.data, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, {size_t(tensor.columns), size_t(tensor.rows)},
                       tensor.stride * sizeof(bf16), {kSlabColumns, kExpandedTile}, CU_TENSOR_MAP_SWIZZLE_128B);
}

}  // namespace

std::function<void(const ExpandedPass&)> compileExpandedAttention(Context& context, const LatentAttentionOp& op) {
  const auto kernel = context.load(expandedAttention);
  const Allocation taken = context.scratch(Scratch::latentCounter, sizeof(unsigned));
  return [=, &context](const ExpandedPass& pass) {
    int tiles = 0;
    for (int index = 0; index < pass.count; index++) tiles += ceilDivide(pass.sequences[index].rows, kExpandedTile);
    const dim3 blocks(std::min(tiles * pass.heads, context.multiprocessors));
    context.launch(kernel, {blocks, kConsumers + kWarpgroup, sizeof(Shared)},
                   {mapOf(op.queries), mapOf(pass.tokens), mapOf(pass.expanded), pass, op.output, op.scale, tiles,
                    static_cast<unsigned*>(taken.get())});
  };
}

}  // namespace octavo::cuda::latent
