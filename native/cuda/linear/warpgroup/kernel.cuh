// A linear of many rows on Hopper's wgmma.
//
// Weights are the 64-row operand and tokens the other, so few tokens waste nothing. One thread feeds a ring by
// bulk copies, and each consumer warpgroup owns 64 weight rows. Blocks are persistent, unless a cluster splits K.
#pragma once

#include "core/ops/linear.h"
#include "cuda/linear/warpgroup/accumulator.cuh"
#include "cuda/linear/warpgroup/tile_writer.cuh"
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
        clusterSize_(parameters.splits * parameters.sharers),
        split_(blockIdx.x % parameters.splits),
        weightSpans_(ceilDivide(op_.weight.rows, shape().rows() * parameters.sharers)),
        tokenTiles_(ceilDivide(parameters.rows, parameters.tileTokens)) {
    const int depthTiles = tilesAlongK(op_.weight.dtype, op_.weight.columns);
    depths_ = {depthTiles * split_ / parameters.splits, depthTiles * (split_ + 1) / parameters.splits};
  }

  __device__ void run() {
    if (threadIdx.x < parameters_.stages) {
      barriers_.full[threadIdx.x].initialize(1);
      barriers_.empty[threadIdx.x].initialize(kGroups * 4 * parameters_.sharers);
    }
    if (threadIdx.x < kGroups) {
      barriers_.outputReady[threadIdx.x].initialize(1);
      barriers_.partsLanded[threadIdx.x].initialize(1);
    }
    if constexpr (std::is_same_v<Weight, Fp4>) memory_.fp4Table->fill();
    __syncthreads();
    if (parameters_.sharers > 1) meetCluster();
    if (parameters_.leadStages == 0) letNextKernelStart();
    if (group_ == kGroups) {
      if constexpr (shape().wide()) shrinkRegisters<40>();
      if (threadIdx.x == kGroups * kWarpgroup) produce();
    } else {
      if constexpr (shape().wide()) growRegisters<232>();
      consume();
    }
  }

 private:
  static constexpr int kRuns = kTokens / 8;
  using Sums = float[kRuns][4];
  using Writer = TileWriter<kTokens>;

  // Tokens vary fastest, within bands.
  template <typename Visit>
  __device__ void forEachTile(Visit visit) const {
    // L2 keeps a band while the weights go by: 16 MB at usual depths.
    const bool deep = shape().wide() && tilesAlongK(op_.weight.dtype, op_.weight.columns) > 32;
    const int tilesInBand = ceilDivide(deep ? 2048 : 4096, kTokens);
#pragma unroll 1
    for (int index = blockIdx.x / clusterSize_; index < weightSpans_ * tokenTiles_;
         index += parameters_.workingBlocks / clusterSize_) {
      const int bandStart = index / (tilesInBand * weightSpans_) * tilesInBand;
      const int bandTiles = min(tilesInBand, tokenTiles_ - bandStart), inBand = index - bandStart * weightSpans_;
      const int weightTile = inBand / bandTiles * parameters_.sharers + sharer();
      visit(Tile{weightTile * shape().rows(), (bandStart + inBand % bandTiles) * parameters_.tileTokens});
    }
  }

  __device__ int tileCount() const {
    return ceilDivide<int>(weightSpans_ * tokenTiles_ - blockIdx.x / clusterSize_,
                           parameters_.workingBlocks / clusterSize_);
  }

  __device__ uint32_t stageAddress(int stage) const {
    return sharedAddress(memory_.ring) + stage * shape().stageBytes();
  }

  __device__ void produce() const {
    prefetchTensorMap(&parameters_.inputMap);
    const uint64_t weightPolicy = cachePolicy(true), inputPolicy = cachePolicy(false);
    const int ratioBytes = kScaledByDepth && op_.quantize.granularity == InputQuantization::vector
                               ? parameters_.tileTokens * sizeof(float)
                               : 0;
    const auto copyWeights = [&](Tile tile, int depth, int stage) {
      barriers_.full[stage].arriveExpecting(shape().weightBytes() + parameters_.tileTokens * kTileRowBytes +
                                            ratioBytes);
      constexpr int kBoxes = shape().weightBoxes(), kBoxWords = shape().tileBytes / kBoxes / sizeof(uint64_t);
#pragma unroll
      for (int box = 0; box < kBoxes; box++) {
        copyBox(stageAddress(stage) + box * shape().weightBytes() / kBoxes, &parameters_.weightMap,
                (depth * kBoxes + box) * kBoxWords, tile.firstRow / kTileRows, barriers_.full[stage], weightPolicy);
      }
    };
    const auto copyInputs = [&](Tile tile, int depth, int stage) {
      const uint32_t target = stageAddress(stage) + shape().inputOffset();
      Barrier& full = barriers_.full[stage];
      if (ratioBytes > 0) {
        const size_t first = vectorScaleIndex(op_.input, depth + 1 < depths_.end, depth, tile.firstToken);
        copyBulk(sharedAddress(memory_.inputRatios + stage * kTokens), parameters_.inputScales + first, ratioBytes,
                 full, inputPolicy);
      }
      if (parameters_.sharers > 1) {
        const int half = sharer() * parameters_.tileTokens / 2;
        copyBoxToPair(target + half * kTileRowBytes, &parameters_.inputMap, depth * kTileRowBytes,
                      tile.firstToken + half, full);
      } else {
        copyBox(target, &parameters_.inputMap, depth * kTileRowBytes, tile.firstToken, full, inputPolicy);
      }
    };

    RingCursor cursor;
    bool first = true;
    int stagesLeft = 0;
    forEachTile([&](Tile tile) {
      // The ring fills with weights while the previous kernel still runs.
      const int early = first ? min(parameters_.stages, depths_.end - depths_.first) : 0;
#pragma unroll 1
      for (int stage = 0; stage < early; stage++) copyWeights(tile, depths_.first + stage, stage);
      if (first && parameters_.leadStages > 0) stagesLeft = tileCount() * (depths_.end - depths_.first);
      if (first) awaitEarlierKernels();
      first = false;
#pragma unroll 1
      for (int depth = depths_.first; depth < depths_.end; depth++, cursor.advance(parameters_.stages)) {
        if (depth - depths_.first >= early) {
          barriers_.empty[cursor.stage].wait(cursor.parity ^ 1);
          copyWeights(tile, depth, cursor.stage);
        }
        copyInputs(tile, depth, cursor.stage);
        if (parameters_.leadStages > 0 && --stagesLeft < parameters_.leadStages) letNextKernelStart();
      }
#pragma unroll 1
      for (int group = 0; borrowsStages() && group < kGroups; group++, cursor.advance(parameters_.stages)) {
        barriers_.empty[cursor.stage].wait(cursor.parity ^ 1);
        fetchResidual(parameters_, tile, group, stageAddress(cursor.stage), barriers_.full[cursor.stage]);
      }
    });
    // A release that crosses the cluster can lag by microseconds, and faults if it finds its block gone.
#pragma unroll 1
    for (int stage = 0; stage < parameters_.stages; stage++, cursor.advance(parameters_.stages)) {
      barriers_.empty[cursor.stage].wait(cursor.parity ^ 1);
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
      const int slot = split_ - (split_ > finisher);
      const uint32_t target = inClusterBlock(sharedAddress(parts + slot * kRuns * kWarpgroup), finisher);
#pragma unroll
      for (int run = 0; run < kRuns; run++) {
        sendAcrossCluster(target + run * kWarpgroup * sizeof(float4), sums[run],
                          inClusterBlock(landed.address(), finisher));
      }
      return meetCluster();  // stays while its parts travel: the finishers arrive by exiting
    }
    if (leadsGroup()) landed.arriveExpecting(others * shape().partBytes());
    landed.wait(0);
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
    Accumulator<Weight, kGroups, kTokens> accumulator(parameters_, memory_, depths_, group(), split_);
    Writer writer(parameters_, group(), memory_.outputTiles + group() * shape().outputBytes(op_),
                  memory_.tokenScales + group() * kTokens, barriers_.outputReady[group()]);
    // Halfway along K, the last tile's store has left the output tile.
    const int outputDepth = finishesGroup() ? (depths_.first + depths_.end) / 2 : -1;
    forEachTile([&](Tile tile) {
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

  __device__ int group() const { return kGroups > 1 ? group_ : 0; }
  __device__ bool borrowsStages() const { return shape().wide() && parameters_.outputsInRing; }
  __device__ bool finishesGroup() const { return split_ == (parameters_.splits > 1 ? group() : 0); }
  __device__ int sharer() const { return blockIdx.x & (parameters_.sharers - 1); }

  const WarpgroupParameters& parameters_;
  const LinearOp& op_;
  const SharedParts memory_;
  WarpgroupBarriers& barriers_;
  const int clusterSize_, split_, weightSpans_, tokenTiles_;
  DepthRange depths_;
  const int group_ = uniform(threadIdx.x / kWarpgroup);
};

template <typename Weight, int kGroups, int kTokens, bool kScaledByDepth>
__global__ void __launch_bounds__(TileShape{kGroups, kTokens}.threads(),
                                  TileShape{kGroups, kTokens}.blocksPerMultiprocessor())
    warpgroupGemm(const __grid_constant__ WarpgroupParameters parameters) {
#if __CUDA_ARCH__ == 900
  if (blockIdx.x >= parameters.workingBlocks) return letNextKernelStart(), awaitEarlierKernels();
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
