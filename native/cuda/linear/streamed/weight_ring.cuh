// A block's weight tiles, on their way through shared memory.
//
// A stage holds a tile for each multiplying warp. They are neighbours along K, so one copy fills it.
#pragma once

#include "cuda/linear/streamed/pace.cuh"

namespace octavo::cuda::streamed {

template <typename Weight, bool kScaledByDepth>
class WeightRing {
  static constexpr int kBytes = kTileBytesOf<Weight>;
  static constexpr int kTileStride = kMultiplierWarps * kBytes;

 public:
  struct Taken {
    WeightTile<Weight> tile;
    float2 scales{1, 1};  // of the lane's two rows
  };

  // Scales travel with their stage, and lie after all the tiles.
  static int stageBytes(const LinearOp& op) {
    return kTileStride + kMultiplierWarps * scaleCountOf(op) * sizeof(float);
  }

  __device__ WeightRing(const Parameters& parameters, Control& control, uint8_t* memory)
      : parameters_(parameters),
        control_(control),
        tiles_(memory + parameters.layout.ring),
        scaleCount_(scaleCountOf(parameters.op)),
        scales_(reinterpret_cast<float*>(tiles_ + parameters.layout.stages * kTileStride)) {}

  // Every warp must call, and the block must then synchronise. One warp would set the barriers up one after another.
  __device__ void initialize(int warp) const {
    static_assert(kMaxStages <= kThreads / kWarp);
    if (warp >= parameters_.layout.stages || lane() != 0) return;
    control_.landed[warp].initialize((parameters_.bulkCopies ? 1 : kWarp) + kScaledByDepth * kWarp);
    control_.taken[warp].initialize(kMultiplierWarps);
  }

  // One warp's whole job.
  __device__ void feed() {
    const int tiles = tileCount(parameters_);
    Pace pace(parameters_, control_);
#pragma unroll 1
    for (int batch = 0; batch < tiles; batch += kBatchTiles) {
#pragma unroll 1
      for (int depth = 0; depth < parameters_.depthTiles; depth += kMultiplierWarps) {
#pragma unroll 1
        for (int tile = batch; tile < min(batch + kBatchTiles, tiles); tile++) {
          pace.awaitTurn(cursor_);
          fill(rowTileOf(tile), depth);
          cursor_.advance(parameters_.layout.stages);
        }
      }
    }
    pace.finish();
    if (kScaledByDepth || !parameters_.bulkCopies) awaitAllCopies();
  }

  // One tile of the next stage. Every multiplying warp must take one.
  __device__ Taken take(int place) {
    const int stage = cursor_.stage;
    control_.landed[stage].wait(cursor_.parity);
    Taken taken;
    taken.tile.load(tiles_ + stage * kTileStride + place * kBytes);
    if constexpr (kScaledByDepth) {
      taken.scales = reinterpret_cast<float2*>(scalesOf(stage) + place * scaleCount_)[lane() / 4 & scaleCount_ / 2 - 1];
    }
    __syncwarp();
    if (lane() == 0) control_.taken[stage].arrive();
    cursor_.advance(parameters_.layout.stages);
    return taken;
  }

 private:
  // Of one tile.
  OCTAVO_SHARED static int scaleCountOf(const LinearOp& op) {
    return !kScaledByDepth ? 0 : op.scales.granularity == WeightScales::vector ? kTileRows : kTileRows / kRowGroup;
  }

  __device__ float* scalesOf(int stage) const { return scales_ + stage * kMultiplierWarps * scaleCount_; }

  __device__ void fill(int rowTile, int depth) const {
    const LinearOp& op = parameters_.op;
    const int count = min(kMultiplierWarps, parameters_.depthTiles - depth), bytes = count * kBytes;
    const auto* source =
        static_cast<const uint8_t*>(op.weight.data) + size_t(rowTile * parameters_.depthTiles + depth) * kBytes;
    const uint32_t target = sharedAddress(tiles_) + cursor_.stage * kTileStride;
    Barrier& landed = control_.landed[cursor_.stage];
    if (!parameters_.bulkCopies) {
#pragma unroll 1
      for (int at = lane() * kChunkBytes; at < bytes; at += kWarp * kChunkBytes) copyOrZero(target + at, source + at);
      landed.arriveWhenCopiesLand();
    } else if (lane() == 0) {
      landed.arriveExpecting(bytes);
      copyBulk(target, source, bytes, landed, cachePolicy(true));
    }
    if constexpr (kScaledByDepth) {
#pragma unroll 1
      for (int i = lane(); i < count * scaleCount_; i += kWarp) {
        const int inTile = i & scaleCount_ - 1, row = rowTile * kTileRows + inTile / 2 + inTile % 2 * kRowGroup;
        copyWord(sharedAddress(scalesOf(cursor_.stage) + i),
                 depthScaleAt(op.scales, row, depth + (i >> __popc(scaleCount_ - 1))));
      }
      landed.arriveWhenCopiesLand();
    }
  }

  const Parameters& parameters_;
  Control& control_;
  uint8_t* const tiles_;
  const int scaleCount_;
  float* const scales_;
  RingCursor cursor_;
};

}  // namespace octavo::cuda::streamed
