// Sizes the wgmma product's ring and grid for its batches.
#include "cuda/experts/grouped/warpgroup/ring.cuh"
#include "cuda/linear/weight_tile.cuh"

namespace octavo::cuda::experts {

ProductLaunch compileWarpgroupProduct(Context& context, const ExpertStack& stack, bool gated) {
  const auto& [weight, scales] = stack;
  const auto kernelFor =
      pickForWeights(weight.dtype, {}, [&]<typename Weight, bool>() { return warpgroupKernel<Weight>; });
  const auto narrowKernel = context.load(kernelFor(gated, false)), wideKernel = context.load(kernelFor(gated, true));
  const int tileBytes = tileBytesOf(weight.dtype), tableBytes = weight.dtype == DType::fp4 ? sizeof(Fp4Table) : 0;
  const CUtensorMap weightMap = mapWeights(weight, kBlockTiles);
  const int stageScales = !scaledByDepth(scales)                      ? 0
                          : scales.granularity == WeightScales::block ? kBlockRows / kRowGroup
                                                                      : kBlockRows;

  return [=, &context](const GroupedProduct& product, int) {
    const bool wide = product.plan.batchSlots > kNarrowBatch;
    const bool pairs = wide && product.rowBlocks() % 2 == 0 && context.multiprocessors % 2 == 0;
    const int stageBytes = kBlockTiles * tileBytes + product.plan.batchSlots * kTileRowBytes;
    WarpgroupParameters parameters{weightMap, product, stageBytes, 0, pairs ? 2 : 1, stageScales};
    // Two narrow blocks on a multiprocessor keep more weights in flight than one with a deeper ring.
    Grid grid = context.oneBlockEach(warpgroupThreads(wide));
    if (wide) grid.sharedBytes = context.sharedBytesPerBlock;
    if (!wide) grid.blocks.x *= 2;
    grid.cluster = parameters.sharers;
    const int ringBytes = grid.sharedBytes - kConsumers * (parameters.outputBytes() + parameters.slotScaleBytes()) -
                          sizeof(RingBarriers) - tableBytes;
    parameters.stages = std::min<int>(kMostRingStages, ringBytes / (stageBytes + stageScales * sizeof(float)));
    context.launch(wide ? wideKernel : narrowKernel, grid, parameters);
  };
}

}  // namespace octavo::cuda::experts
