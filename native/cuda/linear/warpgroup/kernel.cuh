// A linear of many rows on Hopper's wgmma.
//
// Weights are the 64-row operand and tokens the other, so few tokens waste nothing. Two threads feed a ring by
// bulk copies, and each consumer warpgroup owns 64 weight rows. Blocks are persistent, unless a cluster splits K.
#pragma once

#include "core/ops/linear.h"
#include "cuda/linear/warpgroup/accumulator.cuh"
#include "cuda/linear/warpgroup/feeder.cuh"
#include "cuda/linear/warpgroup/variants.h"

namespace octavo::cuda {

template <typename Weight, int kGroups, int kTokens, bool kScaledByDepth>
class WarpgroupGemm {
 public:
  OCTAVO_SHARED static constexpr TileShape shape() { return {kGroups, kTokens, kTileBytesOf<Weight>}; }

  __device__ WarpgroupGemm(const WarpgroupParameters& parameters, uint8_t* memory)
      : parameters_(parameters),
        op_(parameters.op),
        memory_(shape().divide(memory, parameters)),
        barriers_(*memory_.barriers),
        work_(parameters, shape()) {}

  __device__ void run() const {
    if (electOne()) initializeBarriers();
    if constexpr (std::is_same_v<Weight, Fp4>) memory_.fp4Table->fill();
    __syncthreads();
    if (parameters_.sharers > 1) meetCluster();
    if (parameters_.leadStages == 0) letNextKernelStart();
    if (warp_ / 4 == kGroups) {
      if constexpr (shape().wide()) shrinkRegisters<40>();
      Feeder<shape(), kScaledByDepth> feeder(parameters_, memory_, work_);
      if (warp_ % 4 == 0) {
        if (electOne()) feeder.feedWeights();
      } else if (warp_ % 4 == 1) {
        if (electOne()) feeder.feedInputs();
      }
    } else {
      if constexpr (shape().wide()) growRegisters<232>();
      consume();
    }
  }

 private:
  static constexpr int kRuns = kTokens / 8;
  using Sums = float[kRuns][4];

  // Each warp does a share: the lanes of one would take turns.
  __device__ void initializeBarriers() const {
#pragma unroll 1
    for (int stage = warp_; stage < parameters_.stages; stage += shape().threads() / kWarp) {
      barriers_.full[stage].initialize(kFeeders);
      barriers_.empty[stage].initialize(kGroups * 4 * parameters_.sharers);
    }
    if (const int group = 3 - warp_; group >= 0 && group < kGroups) {
      barriers_.outputReady[group].initialize(1);
      barriers_.partsLanded[group].initialize(1);
    }
  }

  // Block g of the cluster finishes consumer g. A block that splits K has only this tile, so its ring is then free to
  // receive the other blocks' parts.
  __device__ void gatherSplits(Sums& sums) const {
    const int others = parameters_.splits - 1, finisher = group();
    Barrier& landed = barriers_.partsLanded[group()];
    float4* const parts = reinterpret_cast<float4*>(memory_.ring) + threadIdx.x % kWarpgroup;
    meetCluster();
    if (!finishesGroup()) {
      const int slot = work_.split - (work_.split > finisher);
      const uint32_t target = inClusterBlock(sharedAddress(parts + slot * kRuns * kWarpgroup), finisher);
#pragma unroll
      for (int run = 0; run < kRuns; run++) {
        sendAcrossCluster(target + run * kWarpgroup * sizeof(float4), sums[run],
                          inClusterBlock(landed.address(), finisher));
      }
      return meetCluster();  // stays while its parts travel
    }
    if (leadsGroup()) landed.arriveExpecting(others * shape().partBytes());
    landed.wait(0);
    arriveAtCluster();
#pragma unroll 1
    for (int slot = 0; slot < others; slot++) {
#pragma unroll
      for (int run = 0; run < kRuns; run++) {
        const float4 part = parts[(slot * kRuns + run) * kWarpgroup];
        sums[run][0] += part.x, sums[run][1] += part.y, sums[run][2] += part.z, sums[run][3] += part.w;
      }
    }
  }

  __device__ void consume() const {
    Accumulator<Weight, kGroups, kTokens> accumulator(parameters_, memory_, work_.depths, group(), work_.split);
    TileWriter<kTokens> writer(parameters_, group(), memory_.outputTiles + group() * shape().outputBytes(op_),
                               memory_.tokenScales + group() * kTokens, barriers_.outputReady[group()]);
    // By a quarter of K, the last tile's store has left the output tile. Consumers spread out over the next half, as
    // their residuals would hold up the rings if all came at once.
    const int turn = 8 + (blockIdx.x * kGroups + group()) % 16, depthCount = work_.depths.end - work_.depths.first;
    const int outputDepth = finishesGroup() ? work_.depths.first + depthCount * turn / 32 : -1;
    work_.forEachTile([&](Tile tile) {
      const Epilogue epilogue(op_, tile.weightRow());
      const auto prepareWriter = [&](int depth) {
        accumulator.returnStage();
        if (depth == outputDepth) writer.prepare(tile);
      };
      awaitEarlierKernels();
      Sums sums;
      if constexpr (std::is_same_v<Weight, GroupedF8>) {
        accumulator.addGrouped(sums, prepareWriter);
      } else if constexpr (kCompressed<Weight>) {
        accumulator.addCompressed(sums, prepareWriter);
      } else if constexpr (kScaledByDepth) {
        accumulator.addScaledByDepth(sums, tile.weightRow(), prepareWriter);
      } else {
        accumulator.addDense(sums, prepareWriter);
      }
      if (borrowsStages()) writer.useTile(accumulator.borrowStage());
      if (parameters_.splits > 1) gatherSplits(sums);
      if (finishesGroup()) writer.finish(tile, epilogue, sums);
    });
    accumulator.returnStage();
  }

  __device__ int group() const { return kGroups > 1 ? warp_ / 4 : 0; }
  __device__ bool borrowsStages() const { return shape().wide() && parameters_.outputsInRing; }
  __device__ bool finishesGroup() const { return work_.split == (parameters_.splits > 1 ? group() : 0); }

  const WarpgroupParameters& parameters_;
  const LinearOp& op_;
  const SharedParts memory_;
  WarpgroupBarriers& barriers_;
  const BlockWork work_;
  const int warp_ = uniform(threadIdx.x / kWarp);
};

template <typename Weight, int kGroups, int kTokens, bool kScaledByDepth>
__global__ void __launch_bounds__(TileShape{kGroups, kTokens}.threads(),
                                  TileShape{kGroups, kTokens}.blocksPerMultiprocessor())
    warpgroupGemm(const __grid_constant__ WarpgroupParameters parameters) {
#if __CUDA_ARCH__ == 900
  if (threadIdx.x == 0) prefetchTensorMap(&parameters.weightMap), prefetchTensorMap(&parameters.inputMap);
  WarpgroupGemm<Weight, kGroups, kTokens, kScaledByDepth>(parameters, dynamicSharedMemory()).run();
#endif
}

template <typename Weight, bool kScaledByDepth, int kGroups, int... kTokens>
void addVariants(std::vector<WarpgroupVariant>& variants) {
  (variants.push_back(
       {{kGroups, kTokens, kTileBytesOf<Weight>}, warpgroupGemm<Weight, kGroups, kTokens, kScaledByDepth>}),
   ...);
}

template <typename Weight, bool kScaledByDepth>
std::vector<WarpgroupVariant> warpgroupVariants() {
  std::vector<WarpgroupVariant> variants;
  addVariants<Weight, kScaledByDepth, 1, 16, 32, 64, 128>(variants);
  addVariants<Weight, kScaledByDepth, 2, 64, 128, 256, 192>(variants);
  // One consumer cannot decode as fast as memory delivers.
  if constexpr (kCompressed<Weight>) addVariants<Weight, kScaledByDepth, 2, 16, 32>(variants);
  return variants;
}

}  // namespace octavo::cuda
