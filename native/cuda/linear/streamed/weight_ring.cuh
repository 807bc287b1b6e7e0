// A block's weight tiles, on their way through shared memory.
//
// A stage holds a tile for each warp. They are neighbours along K, so one copy fills it. Asking for a copy takes a warp
// as long as multiplying a tile, so the warps take turns at that.
#pragma once

#include "core/ops/linear.h"
#include "cuda/linear/streamed/parameters.cuh"

namespace octavo::cuda::streamed {

template <typename Weight, bool kScaledByDepth>
class WeightRing {
  static constexpr int kBytes = kTileBytesOf<Weight>;
  static constexpr int kTileStride = kWarps * kBytes;
  // These fill while the previous kernel runs, and its inputs queue behind them. FP4 is decoded too slowly to make up
  // for a long wait.
  static constexpr int kEarlyStages = std::is_same_v<Weight, Fp4> ? 4 : kMaxStages;

 public:
  // Scales travel with their stage, and lie after all the tiles.
  static int stageBytes(const LinearOp& op) { return kTileStride + kWarps * scaleCountOf(op) * sizeof(float); }

  __device__ WeightRing(const Parameters& parameters, Share share, Control& control, uint8_t* memory)
      : parameters_(parameters),
        share_(share),
        control_(control),
        tiles_(memory),
        scaleCount_(scaleCountOf(parameters.op)),
        scales_(reinterpret_cast<float*>(memory + parameters.layout.stages * kTileStride)),
        untilTurn_(warp_ + 1),
        nextFill_(warp_ + parameters.layout.stages) {}

  // The block must synchronise before it takes a tile.
  __device__ void start() {
    static_assert(kMaxStages <= kWarps);
    if (const int stage = warp_; stage < parameters_.layout.stages) {
      if (lane() == 0) {
        control_.landed[stage].initialize((parameters_.bulkCopies ? 1 : kWarp) + kScaledByDepth * kWarp);
        control_.taken[stage].initialize(kWarps);
      }
      __syncwarp();
      if (stage < kEarlyStages && stage < fillCount()) fill(stage, stage);
    }
  }

  // Call once the inputs have been asked for, which would otherwise queue behind these copies too.
  __device__ void fillRest() {
    if (kEarlyStages < kMaxStages && warp_ >= kEarlyStages && warp_ < min(parameters_.layout.stages, fillCount())) {
      fill(warp_, warp_);
    }
  }

  // The warp's next tile, and the scales of the lane's two rows. Past the end of K they hold anything.
  __device__ WeightTile<Weight> take(float2& scales) {
    const int stage = cursor_.stage;
    control_.landed[stage].wait(cursor_.parity);
    WeightTile<Weight> tile;
    tile.load(tiles_ + stage * kTileStride + warp_ * kBytes);
    if constexpr (kScaledByDepth) {
      scales = reinterpret_cast<float2*>(scalesOf(stage) + warp_ * scaleCount_)[lane() / 4 & scaleCount_ / 2 - 1];
    }
    __syncwarp();
    if (lane() == 0) control_.taken[stage].arrive();
    if (--untilTurn_ < 0) refill();
    cursor_.advance(parameters_.layout.stages);
    return tile;
  }

 private:
  // Of one tile.
  OCTAVO_SHARED static int scaleCountOf(const LinearOp& op) {
    return !kScaledByDepth ? 0 : op.scales.granularity == WeightScales::vector ? kTileRows : kTileRows / kRowGroup;
  }

  __device__ static int lane() { return threadIdx.x % kWarp; }
  __device__ float* scalesOf(int stage) const { return scales_ + stage * kWarps * scaleCount_; }
  __device__ int rounds() const { return ceilDivide<unsigned>(share_.depthTiles, kWarps); }
  __device__ int fillCount() const { return share_.tiles * rounds(); }

  // The stage before the one just taken, which the other warps have most likely left.
  __device__ void refill() {
    if (nextFill_ < fillCount()) {
      const bool lastLap = cursor_.stage == 0;
      const int stage = (lastLap ? parameters_.layout.stages : cursor_.stage) - 1;
      control_.taken[stage].wait(cursor_.parity ^ lastLap);
      fill(stage, nextFill_);
    }
    untilTurn_ = kWarps - 1, nextFill_ += kWarps;
  }

  // Exact for small numbers, in a few instructions.
  __device__ static int quotient(int value, int divisor) { return (value + 0.5f) * fastReciprocal(divisor); }

  // `index` counts in the share's order.
  __device__ void fill(int stage, int index) const {
    const LinearOp& op = parameters_.op;
    const int batch = quotient(index, kBatchTiles * rounds()) * kBatchTiles, inBatch = index - batch * rounds();
    const int width = min(kBatchTiles, share_.tiles - batch), round = quotient(inBatch, width);
    const int rowTile = Share::rowTile(batch + inBatch - round * width), depth = round * kWarps;
    const int count = min(kWarps, share_.depthTiles - depth);
    const auto* source =
        static_cast<const uint8_t*>(op.weight.data) + size_t(rowTile * share_.depthTiles + depth) * kBytes;
    const uint32_t target = sharedAddress(tiles_) + stage * kTileStride;
    Barrier& landed = control_.landed[stage];
    if (!parameters_.bulkCopies) {
#pragma unroll 1
      for (int at = lane() * kChunkBytes; at < count * kBytes; at += kWarp * kChunkBytes)
        copyOrZero(target + at, source + at);
      landed.arriveWhenCopiesLand();
    } else if (lane() == 0) {
      landed.arriveExpecting(count * kBytes);
      copyBulk(target, source, count * kBytes, landed, cachePolicy(true));
    }
    if constexpr (kScaledByDepth) {
#pragma unroll 1
      for (int i = lane(); i < count * scaleCount_; i += kWarp) {
        const int inTile = i & scaleCount_ - 1, row = rowTile * kTileRows + inTile / 2 + inTile % 2 * kRowGroup;
        copyWord(sharedAddress(scalesOf(stage) + i),
                 depthScaleAt(op.scales, row, depth + (i >> __popc(scaleCount_ - 1))));
      }
      landed.arriveWhenCopiesLand();
    }
  }

  const int warp_ = warpIndex();
  const Parameters& parameters_;
  const Share share_;
  Control& control_;
  uint8_t* const tiles_;
  const int scaleCount_;
  float* const scales_;
  int untilTurn_, nextFill_;
  RingCursor cursor_;
};

}  // namespace octavo::cuda::streamed
