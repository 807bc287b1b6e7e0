// One warp's weight tiles, on their way through shared memory.
#pragma once

#include "core/ops/linear.h"
#include "cuda/linear/streamed/parameters.cuh"

namespace octavo::cuda::streamed {

template <typename Weight, bool kScaledByDepth>
class WeightRing {
  static constexpr int kBytes = kTileBytesOf<Weight>;
  static constexpr int kTileStride = kWarps * kBytes;

 public:
  // Scales travel with their stage, and lie after all the tiles.
  static int stageBytes(const LinearOp& op) { return kTileStride + kWarps * scaleCountOf(op) * sizeof(float); }

  __device__ WeightRing(const Parameters& parameters, Share share, Control& control, uint8_t* memory)
      : parameters_(parameters),
        share_(share),
        control_(control),
        tiles_(memory + warp_ * kBytes),
        scaleCount_(scaleCountOf(parameters.op)),
        scales_(reinterpret_cast<float*>(memory + parameters.layout.stages * kTileStride) + warp_ * scaleCount_) {
    next_ = {0, warp_ < share.depthTiles ? 0 : share.tiles, warp_};
  }

  __device__ void start() {
    const int lane = threadIdx.x % kWarp;
    if (lane < parameters_.layout.stages) {
      control_.landed[warp_][lane].initialize((parameters_.bulkCopies ? 1 : kWarp) + scaleCount_);
    }
    __syncwarp();
#pragma unroll 1
    for (int stage = 0; stage < parameters_.layout.stages; stage++) request(stage);
  }

  // Calls use(tile, the scales of the lane's two rows), then asks for another tile in its place.
  template <typename Use>
  __device__ void take(Use use) {
    control_.landed[warp_][cursor_.stage].wait(cursor_.parity);
    use(tiles_ + cursor_.stage * kTileStride,
        kScaledByDepth ? scalesOf(cursor_.stage)[threadIdx.x % kWarp / 4 & scaleCount_ / 2 - 1] : float2{1, 1});
    request(cursor_.stage);
    cursor_.advance(parameters_.layout.stages);
  }

 private:
  // Of one tile.
  OCTAVO_SHARED static int scaleCountOf(const LinearOp& op) {
    return !kScaledByDepth ? 0 : op.scales.granularity == WeightScales::vector ? kTileRows : kTileRows / kRowGroup;
  }

  __device__ float2* scalesOf(int stage) const {
    return reinterpret_cast<float2*>(scales_ + stage * kWarps * scaleCount_);
  }

  __device__ void advance() {
    if (++next_.tile < min(next_.batch + kBatchTiles, share_.tiles)) return;
    next_.depth += kWarps;
    if (next_.depth >= share_.depthTiles) next_.depth = warp_, next_.batch += kBatchTiles;
    next_.tile = next_.batch;
  }

  __device__ void request(int stage) {
    if (next_.tile >= share_.tiles) return;
    const LinearOp& op = parameters_.op;
    const int lane = threadIdx.x % kWarp;
    const auto* source = static_cast<const uint8_t*>(op.weight.data) +
                         size_t(Share::rowTile(next_.tile) * share_.depthTiles + next_.depth) * kBytes;
    const uint32_t target = sharedAddress(tiles_) + stage * kTileStride;
    Barrier& landed = control_.landed[warp_][stage];
    __syncwarp();
    if (!parameters_.bulkCopies) {
      for (int at = lane * kChunkBytes; at < kBytes; at += kWarp * kChunkBytes) copyOrZero(target + at, source + at);
      landed.arriveWhenCopiesLand();
    } else if (lane == 0) {
      landed.arriveExpecting(kBytes);
      copyBulk(target, source, kBytes, landed, cachePolicy(true));
    }
    if (lane < scaleCount_) {
      const int row = Share::rowTile(next_.tile) * kTileRows + lane / 2 + lane % 2 * kRowGroup;
      copyWord(sharedAddress(scalesOf(stage)) + lane * sizeof(float), depthScaleAt(op.scales, row, next_.depth));
      landed.arriveWhenCopiesLand();
    }
    advance();
  }

  const int warp_ = warpIndex();
  const Parameters& parameters_;
  const Share share_;
  Control& control_;
  uint8_t* const tiles_;
  const int scaleCount_;
  float* const scales_;
  struct {
    int batch, tile, depth;
  } next_;
  RingCursor cursor_;
};

}  // namespace octavo::cuda::streamed
