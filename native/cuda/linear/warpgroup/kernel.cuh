// A linear of many rows on Hopper's wgmma.
//
// Weights are the 64-row operand and tokens the other, so few tokens waste nothing. One thread feeds a ring by
// bulk copies, and each consumer warpgroup owns 64 weight rows. Blocks are persistent, unless a cluster splits K.
#pragma once

#include "core/ops/linear.h"
#include "cuda/linear/warpgroup/tile_writer.cuh"
#include "cuda/linear/weight_tile.cuh"

namespace octavo::cuda {

template <typename Element, int kGroups, int kTokens, bool kBlockScaled>
class WarpgroupGemm {
 public:
  OCTAVO_SHARED static constexpr TileShape shape() { return {kGroups, kTokens}; }

  __device__ WarpgroupGemm(const WarpgroupParameters& parameters, uint8_t* memory)
      : parameters_(parameters),
        op_(parameters.op),
        ring_(memory),
        outputs_(memory + parameters.stages * shape().stageBytes()),
        scales_(reinterpret_cast<float*>(outputs_ + kGroups * shape().outputBytes(op_))),
        barriers_(*reinterpret_cast<WarpgroupBarriers*>(scales_ + kGroups * kTokens)),
        clusterSize_(parameters.splits * parameters.sharers),
        split_(blockIdx.x % parameters.splits),
        weightSpans_(ceilDivide(op_.weight.rows, shape().rows() * parameters.sharers)),
        tokenTiles_(ceilDivide(parameters.rows, parameters.tileTokens)) {
    const int depthTiles = tilesAlongK(op_.weight.dtype, op_.weight.columns);
    firstDepth_ = depthTiles * split_ / parameters.splits;
    endDepth_ = depthTiles * (split_ + 1) / parameters.splits;
    outputDepth_ = finishesGroup() ? (firstDepth_ + endDepth_) / 2 : -1;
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
    __syncthreads();
    if (parameters_.sharers > 1) meetCluster();
    letNextKernelStart();
    if (group_ == kGroups) {
      if constexpr (shape().borrowsRegisters()) shrinkRegisters<40>();
      if (threadIdx.x == kGroups * kWarpgroup) produce();
    } else {
      if constexpr (shape().borrowsRegisters()) growRegisters<232>();
      consume();
    }
  }

 private:
  static constexpr int kRuns = kTokens / 8;
  using Sums = float[kRuns][4];
  using Writer = TileWriter<kTokens>;

  // Tokens vary fastest, within bands that L2 can keep while the weights go by.
  template <typename Visit>
  __device__ void forEachTile(Visit visit) const {
    constexpr int kBandTiles = ceilDivide(4096, kTokens);
#pragma unroll 1
    for (int index = blockIdx.x / clusterSize_; index < weightSpans_ * tokenTiles_;
         index += parameters_.workingBlocks / clusterSize_) {
      const int bandStart = index / (kBandTiles * weightSpans_) * kBandTiles;
      const int bandTiles = min(kBandTiles, tokenTiles_ - bandStart), inBand = index - bandStart * weightSpans_;
      const int weightTile = inBand / bandTiles * parameters_.sharers + sharer();
      visit(Tile{weightTile * shape().rows(), (bandStart + inBand % bandTiles) * parameters_.tileTokens});
    }
  }

  __device__ uint32_t stageAddress(int stage) const { return sharedAddress(ring_) + stage * shape().stageBytes(); }

  __device__ void produce() const {
    prefetchTensorMap(&parameters_.inputMap);
    const uint64_t weightPolicy = cachePolicy(true), inputPolicy = cachePolicy(false);
    const auto copyWeights = [&](Tile tile, int depth, int stage) {
      barriers_.full[stage].arriveExpecting(shape().weightBytes() + parameters_.tileTokens * kTileRowBytes);
      copyBox(stageAddress(stage), &parameters_.weightMap, depth * (kTileBytes / sizeof(uint64_t)),
              tile.firstRow / kTileRows, barriers_.full[stage], weightPolicy);
    };
    const auto copyInputs = [&](Tile tile, int depth, int stage) {
      const uint32_t target = stageAddress(stage) + shape().weightBytes();
      Barrier& full = barriers_.full[stage];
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
    forEachTile([&](Tile tile) {
      // The ring fills with weights while the previous kernel still runs.
      const int early = first ? min(parameters_.stages, endDepth_ - firstDepth_) : 0;
#pragma unroll 1
      for (int stage = 0; stage < early; stage++) copyWeights(tile, firstDepth_ + stage, stage);
      if (first) awaitEarlierKernels();
      first = false;
#pragma unroll 1
      for (int depth = firstDepth_; depth < endDepth_; depth++, cursor.advance(parameters_.stages)) {
        if (depth - firstDepth_ >= early) {
          barriers_.empty[cursor.stage].wait(cursor.parity ^ 1);
          copyWeights(tile, depth, cursor.stage);
        }
        copyInputs(tile, depth, cursor.stage);
      }
    });
    // A release that crosses the cluster can lag by microseconds, and faults if it finds its block gone.
#pragma unroll 1
    for (int stage = 0; stage < parameters_.stages; stage++, cursor.advance(parameters_.stages)) {
      barriers_.empty[cursor.stage].wait(cursor.parity ^ 1);
    }
  }

  __device__ void startProducts(Sums& sums, int stage, bool accumulate) const {
    const Operand a = weights_ + stage * shape().stageBytes();
    const Operand b = inputs_ + stage * shape().stageBytes();
    beginProducts();
#pragma unroll
    for (int byte = 0; byte < kTileRowBytes; byte += kProductDepthBytes) {
      multiplyAsync<Element>(sums, a + byte, b + byte, accumulate || byte > 0);
    }
    commitProducts();
  }

  __device__ void release(int stage, bool really = true) const {
    arriveAcrossCluster(firstEmpty_ + stage * sizeof(Barrier), releases_ && really);
  }

  __device__ void accumulate(Tile tile, Sums& sums, RingCursor& cursor, const Writer& writer) const {
    int previous = 0;
#pragma unroll 1
    for (int depth = firstDepth_; depth < endDepth_; depth++, cursor.advance(parameters_.stages)) {
      barriers_.full[cursor.stage].wait(cursor.parity);
      startProducts(sums, cursor.stage, depth > firstDepth_);
      awaitProducts<1>();
      release(previous, depth > firstDepth_);
      previous = cursor.stage;
      if (depth == outputDepth_) writer.prepare(tile);
    }
    awaitProducts<0>();
    pin(sums);
    release(previous);
  }

  // The sums stay in the tensor cores' registers, in units of the current depth tile's scale, and are rescaled
  // between depth tiles. Adding scaled products instead takes twice the registers, and so a narrower tile.
  template <typename Start>
  __device__ void accumulateBlocks(Tile tile, Sums& sums, RingCursor& cursor, const Writer& writer, Start start) const {
    // The warp's lanes hold its two rows of scales for kAhead depth tiles, and ask for them that much earlier.
    constexpr int kAhead = kWarp / 2;
    const float* scales =
        op_.scales.values.row<float>(min(tile.weightRow(), op_.weight.rows - 1) / kTileRows * 2 + threadIdx.x % 2);
    const auto scaleAt = [&](int depth) { return depth < endDepth_ ? scales[depth] : 1; };
    const auto loadPair = [&](int first) {
      const int depth = first + threadIdx.x % kWarp / 2;
      return float2{scaleAt(depth), scaleAt(depth + 1)};
    };
    // A block of zeros may have a scale of zero, which cannot be a unit.
    const auto unit = [](float scale) { return fabsf(scale) < 1e-20f ? 1e-20f : scale; };

    float2 ahead = loadPair(firstDepth_);
    barriers_.full[cursor.stage].wait(cursor.parity);
#pragma unroll 1
    for (int first = firstDepth_; first < endDepth_; first += kAhead) {
      const float ratio = unit(ahead.x) * fastReciprocal(unit(ahead.y));
      ahead = loadPair(first + kAhead);
#pragma unroll 1
      for (int depth = first; depth < min(first + kAhead, endDepth_); depth++) {
        start([&] { startProducts(sums, cursor.stage, depth > firstDepth_); });
        // All else that a turn needs happens while its products run.
        const float low = __shfl_sync(kAllLanes, ratio, 2 * (depth - first)),
                    high = __shfl_sync(kAllLanes, ratio, 2 * (depth - first) + 1);
        if (depth == outputDepth_) writer.prepare(tile);
        const int stage = cursor.stage;
        cursor.advance(parameters_.stages);
        if (depth + 1 < endDepth_) barriers_.full[cursor.stage].wait(cursor.parity);
        awaitProducts<0>();
        pin(sums);
        release(stage);
#pragma unroll
        for (int i = 0; i < 4 * kRuns; i++) sums[i / 4][i % 4] *= i % 4 < 2 ? low : high;
        pin(sums);
      }
    }
  }

  // Block g of the cluster finishes consumer g. A block that splits K has only this tile, so its ring is then free to
  // receive the other blocks' parts.
  __device__ void gatherSplits(Sums& sums) const {
    const int others = parameters_.splits - 1, finisher = group();
    Barrier& landed = barriers_.partsLanded[group()];
    float4* const parts = reinterpret_cast<float4*>(ring_) + threadIdx.x % kWarpgroup;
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
    RingCursor cursor;
    Writer writer(parameters_, group(), outputs_ + group() * shape().outputBytes(op_), scales_ + group() * kTokens,
                  barriers_.outputReady[group()]);
    forEachTile([&](Tile tile) {
      const Epilogue epilogue(op_, tile.weightRow());
      awaitEarlierKernels();
      Sums sums;
      if constexpr (kBlockScaled && kGroups == 2) {
        const Turns turns(group());
        accumulateBlocks(tile, sums, cursor, writer, [&](auto start) { turns.take(), start(), turns.pass(); });
      } else if constexpr (kBlockScaled) {
        accumulateBlocks(tile, sums, cursor, writer, [](auto start) { start(); });
      } else {
        accumulate(tile, sums, cursor, writer);
      }
      if (parameters_.splits > 1) gatherSplits(sums);
      if (finishesGroup()) writer.finish(tile, epilogue, sums);
    });
  }

  __device__ int group() const { return kGroups > 1 ? group_ : 0; }
  __device__ bool finishesGroup() const { return split_ == (parameters_.splits > 1 ? group() : 0); }
  __device__ int sharer() const { return blockIdx.x & (parameters_.sharers - 1); }

  const WarpgroupParameters& parameters_;
  const LinearOp& op_;
  uint8_t* const ring_;
  uint8_t* const outputs_;
  float* const scales_;
  WarpgroupBarriers& barriers_;
  const int clusterSize_, split_, weightSpans_, tokenTiles_;
  int firstDepth_, endDepth_;
  int outputDepth_;  // when to prepare the writer: halfway along K, the last tile's store has left the output tile
  const int group_ = uniform(threadIdx.x / kWarpgroup);
  // The first stage's operands.
  const Operand weights_{sharedAddress(ring_) + group() * kWarpgroupRows * kTileRowBytes};
  const Operand inputs_{sharedAddress(ring_) + shape().weightBytes()};
  // Lane l of a warp releases stages to sharer l.
  const uint32_t firstEmpty_ =
      inClusterBlock(barriers_.empty[0].address(), split_ + (threadIdx.x & (parameters_.sharers - 1)));
  const bool releases_ = threadIdx.x % kWarp < parameters_.sharers;
};

template <typename Element, int kGroups, int kTokens, bool kBlockScaled>
__global__ void __launch_bounds__(TileShape{kGroups, kTokens}.threads(),
                                  TileShape{kGroups, kTokens}.blocksPerMultiprocessor())
    warpgroupGemm(const __grid_constant__ WarpgroupParameters parameters) {
#if __CUDA_ARCH__ == 900
  if (blockIdx.x >= parameters.workingBlocks) return letNextKernelStart(), awaitEarlierKernels();
  WarpgroupGemm<Element, kGroups, kTokens, kBlockScaled>(parameters, dynamicSharedMemory()).run();
#endif
}

}  // namespace octavo::cuda
