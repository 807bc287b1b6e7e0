// Sizes the wgmma product's ring and grid for its batches.
#include "cuda/experts/grouped/warpgroup.cuh"
#include "cuda/tensor_map.h"

namespace octavo::cuda::experts {
namespace {

template <bool kWide>
auto kernelFor(DType dtype, bool gated) {
  if (dtype == DType::f8) return gated ? warpgroupProduct<f8, true, kWide> : warpgroupProduct<f8, false, kWide>;
  return gated ? warpgroupProduct<bf16, true, kWide> : warpgroupProduct<bf16, false, kWide>;
}

}  // namespace

ProductLaunch compileWarpgroupProduct(Context& context, const ExpertStack& stack, bool gated) {
  const auto& [weight, scales] = stack;
  const auto narrowKernel = context.load(kernelFor<false>(weight.dtype, gated));
  const auto wideKernel = context.load(kernelFor<true>(weight.dtype, gated));
  const size_t streamBytes = size_t(tilesAlongK(weight.dtype, weight.columns)) * kTileBytes;
  const CUtensorMap weightMap = makeTensorMap(
      weight.data, CU_TENSOR_MAP_DATA_TYPE_UINT64, {streamBytes / sizeof(uint64_t), size_t(weight.rows / kTileRows)},
      streamBytes, {kTileBytes / sizeof(uint64_t), kBlockRows / kTileRows}, CU_TENSOR_MAP_SWIZZLE_NONE);
  const int stageScales = !scaledByDepth(scales)                      ? 0
                          : scales.granularity == WeightScales::block ? kBlockRows / kRowGroup
                                                                      : kBlockRows;

  return [=, &context](const GroupedProduct& product, int) {
    const bool wide = product.plan.batchSlots > kNarrowBatch;
    const bool pairs = wide && product.rowBlocks() % 2 == 0 && context.multiprocessors % 2 == 0;
    WarpgroupParameters parameters{weightMap, product, 0, pairs ? 2 : 1, stageScales};
    // Two narrow blocks on a multiprocessor keep more weights in flight than one with a deeper ring.
    Grid grid = context.oneBlockEach(warpgroupThreads(wide));
    if (wide) grid.sharedBytes = context.sharedBytesPerBlock;
    if (!wide) grid.blocks.x *= 2;
    grid.cluster = parameters.sharers;
    const int ringBytes = grid.sharedBytes - kConsumers * parameters.outputBytes() - sizeof(WarpgroupControl);
    parameters.stages =
        std::min<int>(kMostRingStages, ringBytes / (parameters.stageBytes() + stageScales * sizeof(float)));
    context.launch(wide ? wideKernel : narrowKernel, grid, parameters);
  };
}

}  // namespace octavo::cuda::experts
