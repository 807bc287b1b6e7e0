// One warp's weight tiles, on their way through shared memory.
#pragma once

#include "core/ops/linear.h"
#include "cuda/linear/streamed/parameters.cuh"

namespace octavo::cuda::streamed {

template <bool kBlockScaled>
class WeightRing {
 public:
  __device__ WeightRing(const Parameters& parameters, Share share, Control& control, uint8_t* memory)
      : parameters_(parameters), share_(share), control_(control), tiles_(memory + warp_ * kTileBytes) {
    next_ = {0, warp_ < share.depthTiles ? 0 : share.tiles, warp_};
  }

  __device__ void start() {
    const int lane = threadIdx.x % kWarp;
    if (lane < parameters_.layout.stages) {
      control_.landed[warp_][lane].initialize((parameters_.bulkCopies ? 1 : kWarp) + 2 * kBlockScaled);
    }
    __syncwarp();
#pragma unroll 1
    for (int stage = 0; stage < parameters_.layout.stages; stage++) request(stage);
  }

  // Calls use(tile, its block scales), then asks for another tile in its place.
  template <typename Use>
  __device__ void take(Use use) {
    control_.landed[warp_][cursor_.stage].wait(cursor_.parity);
    use(tiles_ + cursor_.stage * kStageBytes, kBlockScaled ? control_.scales[warp_][cursor_.stage] : float2{1, 1});
    request(cursor_.stage);
    cursor_.advance(parameters_.layout.stages);
  }

 private:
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
                         size_t(Share::rowTile(next_.tile) * share_.depthTiles + next_.depth) * kTileBytes;
    const uint32_t target = sharedAddress(tiles_) + stage * kStageBytes;
    Barrier& landed = control_.landed[warp_][stage];
    __syncwarp();
    if (!parameters_.bulkCopies) {
      for (int at = lane * kChunkBytes; at < kTileBytes; at += kWarp * kChunkBytes)
        copyOrZero(target + at, source + at);
      landed.arriveWhenCopiesLand();
    } else if (lane == 0) {
      landed.arriveExpecting(kTileBytes);
      copyBulk(target, source, kTileBytes, landed, cachePolicy(true));
    }
    if (kBlockScaled && lane < 2) {
      copyWord(sharedAddress(&control_.scales[warp_][stage]) + lane * sizeof(float),
               op.scales.values.row<float>(2 * Share::rowTile(next_.tile) + lane) + next_.depth);
      landed.arriveWhenCopiesLand();
    }
    advance();
  }

  const int warp_ = warpIndex();
  const Parameters& parameters_;
  const Share share_;
  Control& control_;
  uint8_t* const tiles_;
  struct {
    int batch, tile, depth;
  } next_;
  RingCursor cursor_;
};

}  // namespace octavo::cuda::streamed
