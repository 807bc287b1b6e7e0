// A grouped product on Hopper's wgmma. Blocks are persistent, and take turns at the tiles.
#pragma once

#include "cuda/experts/grouped/warpgroup/consumer.cuh"
#include "cuda/experts/grouped/warpgroup/producer.cuh"

namespace octavo::cuda::experts {

template <typename Weight, bool kGated, bool kWide>
__global__ void __launch_bounds__(warpgroupThreads(kWide), kWide ? 1 : 2)
    warpgroupProduct(const __grid_constant__ WarpgroupParameters parameters) {
#if __CUDA_ARCH__ == 900
  const Ring<Weight> ring(parameters, dynamicSharedMemory());
  ring.initialize();
  __syncthreads();
  if (parameters.sharers > 1) meetCluster();
  letNextKernelStart();
  if (const int group = uniform(threadIdx.x / kWarpgroup); group == kConsumers) {
    if constexpr (kWide) {
      shrinkRegisters<40>();
      // One warp would take about as long over a stage as the consumers do.
      const int warp = uniform(threadIdx.x % kWarpgroup / kWarp);
      if (warp == 0) Producer<Weight, kWeights>(ring).run();
      if (warp == 1) Producer<Weight, kInputs>(ring).run();
      if (warp == 2) Producer<Weight, kScales>(ring).run();
    } else {
      Producer<Weight, kWholeStage>(ring).run();
    }
  } else {
    if constexpr (kWide) growRegisters<232>();
    Consumer<Weight, kGated, kWide>(ring, group).run();
  }
#endif
}

template <typename Weight>
WarpgroupKernel warpgroupKernel(bool gated, bool wide) {
  if (wide) return gated ? warpgroupProduct<Weight, true, true> : warpgroupProduct<Weight, false, true>;
  return gated ? warpgroupProduct<Weight, true, false> : warpgroupProduct<Weight, false, false>;
}

}  // namespace octavo::cuda::experts
