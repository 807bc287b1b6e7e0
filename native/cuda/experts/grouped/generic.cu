// A grouped product on any card from Ampere on, with the weights decoded in registers.
//
// A block multiplies one batch by 128 weight rows. The batch goes through shared memory; each warp reads its own row
// tile straight from memory, one depth tile ahead.
#include "cuda/experts/grouped/layout.cuh"
#include "cuda/linear/weight_tile.cuh"

namespace octavo::cuda::experts {
namespace {

constexpr int kThreads = kBlockRows / kTileRows * kWarp;
constexpr int kRuns = kNarrowBatch / kSlotMultiple;
constexpr int kSlabChunks = kTileRowBytes / kChunkBytes;

__device__ void storeSums(const GroupedProduct& product, const Batch& batch, int row, const float (&sums)[kRuns][4]) {
  const auto store = [&](int slot, int column, float value) {
    *reinterpret_cast<bf16*>(product.outputs.at(batch.firstSlot + slot, column * sizeof(bf16))) = value;
  };
#pragma unroll
  for (int i = 0; i < 2 * kRuns; i++) {
    const int slot = i / 2 * kSlotMultiple + lane() % 4 * 2 + i % 2;
    const float low = sums[i / 2][i % 2], high = sums[i / 2][i % 2 + 2];
    if (slot >= batch.slots) break;
    if (product.gated) {
      store(slot, row / kTileRows * kRowGroup + row % kRowGroup, siluTimes(low, high));
    } else {
      store(slot, row, low), store(slot, row + kRowGroup, high);
    }
  }
}

template <typename Weight>
__global__ void __launch_bounds__(kThreads) genericProduct(const __grid_constant__ GroupedProduct product) {
  using Tile = WeightTile<Weight>;
  constexpr int kSlabs = Tile::kColumns * sizeof(bf16) / kTileRowBytes;
  __shared__ Chunk inputs[2][kSlabs][kNarrowBatch * kSlabChunks];
  awaitEarlierKernels();
  const int index = blockIdx.x / product.rowBlocks();
  if (index >= product.plan.totals->batches) return;
  const Batch batch = product.plan.batches[index];
  const auto& [weight, scales] = product.stack;
  const int row = blockIdx.x % product.rowBlocks() * kBlockRows + threadIdx.x / kWarp * kTileRows + lane() / 4;
  const int stackRow = batch.member * product.expertRows + row, depths = product.inputs.columns / Tile::kColumns;

  Tile next;
  const auto request = [&](int depth) {
    next.load(tileAt(weight, stackRow / kTileRows, depth));
#pragma unroll
    for (int slab = 0; slab < kSlabs; slab++) {
      const uint8_t* source = product.inputs.slabs.run(depth * kSlabs + slab, batch.firstSlot);
      for (int i = threadIdx.x; i < batch.slots * kSlabChunks; i += kThreads) {
        copyOrZero(sharedAddress(&inputs[depth % 2][slab][i]), source + i * kChunkBytes);
      }
    }
  };
  request(0);
  float2 factors{1, 1};
  if (scales.granularity == WeightScales::row) {
    factors = {scales.values.template row<float>(0)[stackRow],
               scales.values.template row<float>(0)[stackRow + kRowGroup]};
  }
  float sums[kRuns][4] = {};
  for (int depth = 0; depth < depths; depth++) {
    typename Tile::Part parts[Tile::kParts];
#pragma unroll
    for (int part = 0; part < Tile::kParts; part++) {
      parts[part] = next.decode(part);
      if constexpr (Tile::kWidened) parts[part].restoreSize();
    }
    if (scaledByDepth(scales)) factors = depthScalesOf(scales, stackRow / kTileRows, depth);
    awaitAllCopies();
    __syncthreads();
    if (depth + 1 < depths) request(depth + 1);
#pragma unroll
    for (int run = 0; run < kRuns; run++) {
      if (run * kSlotMultiple >= batch.slots) break;
      float products[4] = {};
#pragma unroll
      for (int part = 0; part < Tile::kParts; part++) {
        const int chunk = Tile::chunkOf(part), slot = run * kSlotMultiple + lane() / 4;
        Chunk operand = inputs[depth % 2][chunk / kSlabChunks][slot * kSlabChunks + (chunk % kSlabChunks ^ lane() / 4)];
        Tile::arrange(operand);
        parts[part].multiplyAdd(products, operand);
      }
      addScaled(sums[run], products, factors);
    }
  }
  storeSums(product, batch, row, sums);
}

}  // namespace

ProductLaunch compileGenericProduct(Context& context, const ExpertStack& stack) {
  const auto kernel = context.load(
      pickForWeights(stack.weight.dtype, {}, [&]<typename Weight, bool>() { return genericProduct<Weight>; }));
  return [&context, kernel](const GroupedProduct& product, int mostBatches) {
    context.launch(kernel, {dim3(mostBatches * product.rowBlocks()), kThreads}, product);
  };
}

}  // namespace octavo::cuda::experts
