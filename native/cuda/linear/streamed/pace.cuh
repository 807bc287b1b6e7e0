// When a block may ask for its next stage of weights.
//
// Whatever is in flight beyond what keeps memory busy only delays the loads that a step waits for: inputs, and
// attention's. And a kernel that fills its ring while the one before still streams gains nothing, and leaves memory
// idle when that one ends. So it holds back until few blocks are streaming.
#pragma once

#include "cuda/linear/streamed/parameters.cuh"

namespace octavo::cuda::streamed {

// The card's blocks that have begun and still have weights to ask for. It is only a hint: no result depends on it, and
// a block that has begun ignores it.
static __device__ int streamingBlocks;

class Pace {
  // Stages in flight: before the block has begun, after, and if it is one of a few that have markedly more to read.
  static constexpr int kEarly = 1, kUsual = 3, kHurried = 4;

 public:
  __device__ Pace(const Parameters& parameters, Control& control)
      : parameters_(parameters),
        control_(control),
        most_(min(isBehind(parameters) ? kHurried : kUsual, parameters.layout.stages)) {}

  __device__ void awaitTurn(const RingCursor& next) {
    // The first stage is not held back, since the multipliers take it before they ask for their inputs.
    int streaming = begun_ || inFlight_ == 0 ? 0 : streamingNow();
    if (inFlight_ < (begun_ ? most_ : kEarly)) {
      inFlight_++;
    } else {
      control_.landed[oldest_.stage].wait(oldest_.parity);
      oldest_.advance(parameters_.layout.stages);
    }
    control_.taken[next.stage].wait(next.parity ^ 1);
    if (begun_) return;
    while (!(begun_ = uniform(control_.begun)) && uniform(streaming) > gridDim.x / 4) streaming = streamingNow();
    count(1);
  }

  // After the last stage has been asked for.
  __device__ void finish() const { count(-1); }

 private:
  __device__ static bool isBehind(const Parameters& parameters) {
    return blockIdx.x < parameters.blocksWithMore && parameters.blocksWithMore < gridDim.x / 2 &&
           parameters.rowTilesEach < 2 * kUsual;
  }

  __device__ static int streamingNow() { return *static_cast<volatile int*>(&streamingBlocks); }

  __device__ void count(int change) const {
    if (begun_ && lane() == 0) atomicAdd(&streamingBlocks, change);
  }

  const Parameters& parameters_;
  Control& control_;
  const int most_;
  RingCursor oldest_;
  int inFlight_ = 0;
  bool begun_ = false;
};

}  // namespace octavo::cuda::streamed
