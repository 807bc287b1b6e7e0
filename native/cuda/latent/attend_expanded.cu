// Causal attention to expanded keys and values, on Hopper's wgmma.
//
// Blocks are persistent, and take tiles of one head's queries from a counter. One thread feeds the copy engine.
#include <algorithm>

#include "cuda/attention/warpgroup_flash.cuh"
#include "cuda/latent/expanded.h"
#include "cuda/tensor_map.h"

namespace octavo::cuda::latent {
namespace {

using namespace warpgroup_flash;

static_assert(kRows == kExpandedTile);
constexpr int kStages = 2;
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
  static constexpr int firstKey = 0;
  int endKey;  // zero when all work is done
  int row, position, head;
  int firstScratchKey;

  __device__ bool hidesSome(int key, int keys) const { return key + keys > position + 1; }

  __device__ void mask(const Parameters&, auto& softmax, int firstQuery, int key) const {
    const int last = position + firstQuery - key;
    softmax.mask(0, 0, last + laneRow(0)), softmax.mask(1, 0, last + laneRow(1));
  }

  __device__ void write(const Parameters& parameters, auto& softmax, const RowTotals& totals, int firstQuery,
                        RowWriter& writer) const {
    writer.write(softmax, totals, 1, endKey - position - firstQuery, [&](int query) {
      return parameters.output.row<bf16>(row + firstQuery + query) + (parameters.pass.firstHead + head) * kValueSize;
    });
  }
};

using Shared = Tiles<Work, kQuerySize, kValueSize, kExpandedTile, kStages, 1>;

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
  return {sequence->position + min(done + kExpandedTile, sequence->rows), sequence->firstRow + done,
          sequence->position + done, firstHead + index % heads, sequence->firstKey};
}

__device__ void produce(const Parameters& parameters, Shared& shared) {
  const auto fill = [](auto& tile, Handover& handover, int parity, auto copySlab) {
    handover.empty.wait(parity ^ 1);
    handover.full.arriveExpecting(sizeof tile);
#pragma unroll
    for (int column = 0; column < sizeof tile / (kExpandedTile * sizeof(bf16)); column += kSlabColumns) {
      copySlab(column, [&](const CUtensorMap& map, int x, int y) {
        copyBox(sharedAddress(tile.at(0, column)), &map, x, y, handover.full, cachePolicy(false));
      });
    }
  };
  RingCursor cursor;
  unsigned index = 0;
  const auto post = [&](const Work& work) {
    shared.query[0].empty.wait(shared.queryParity(index) ^ 1);
    shared.work(index) = work;
  };
  for (Work work = takeWork(parameters); work.endKey > 0; work = takeWork(parameters), index++) {
    const int firstColumn = work.head * kExpandedSize;
    for (int key = 0; key < work.endKey; key += kExpandedTile, cursor.advance(kStages)) {
      const int row = work.firstScratchKey + key;
      fill(shared.keys[cursor.stage], shared.key[cursor.stage], cursor.parity, [&](int column, auto copy) {
        column < kKeySize ? copy(parameters.expanded, firstColumn + column, row)
                          : copy(parameters.tokens, kLatentSize, row);
      });
      if (key == 0) {
        post(work);
        fill(shared.queries[0], shared.query[0], shared.queryParity(index), [&](int column, auto copy) {
          copy(parameters.queries, (parameters.pass.firstHead + work.head) * kQuerySize + column, work.row);
        });
      }
      fill(shared.values[cursor.stage], shared.value[cursor.stage], cursor.parity,
           [&](int column, auto copy) { copy(parameters.expanded, firstColumn + kKeySize + column, row); });
    }
  }
  post({});
  shared.query[0].full.arrive();
}

__global__ void __launch_bounds__(kConsumers + kWarpgroup, 1)
    expandedAttention(const __grid_constant__ Parameters parameters) {
#if __CUDA_ARCH__ == 900
  auto& shared = *reinterpret_cast<Shared*>(dynamicSharedMemory());
  shared.initialize(1, 1);
  letNextKernelStart();
  awaitEarlierKernels();
  if (uniform(threadIdx.x / kWarpgroup) == 2) {
    shrinkRegisters<40>();
    if (threadIdx.x == kConsumers) produce(parameters, shared);
  } else {
    growRegisters<232>();
    consume<bf16>(shared, parameters, parameters.scale);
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
