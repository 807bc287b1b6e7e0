// One warp's weight tiles on their way through shared memory, each with its scales and, if need be, its inputs.
#pragma once

#include "cuda/experts/streamed/parameters.cuh"

namespace octavo::cuda::experts::streamed {

// A product is a grid of tiles. Blocks take turns at its rows, and a block's warps at the depths of a row.
struct Place {
  int row = blockIdx.x;
  int depth = warpIndex();

  __device__ void advance(int depths) {
    depth += kWarps;
    if (depth >= depths) depth %= kWarps, row += gridDim.x;
  }
};

template <typename Weight>
struct Stage {
  alignas(kChunkBytes) uint8_t weights[kTileBytesOf<Weight>];
  float scales[kTileRows];
  alignas(kTileRowBytes) uint8_t inputs[];
};

// Product has `rows`, `depths`, a `stack`, and locate(place), which gives the row tile and depth tile in that stack.
template <typename Weight, typename Product>
class Ring {
 public:
  __device__ Ring(const Parameters& parameters, const Product& product, Control& control, int inputBytes)
      : parameters_(parameters),
        product_(product),
        inputBytes_(inputBytes),
        stageBytes_(sizeof(Stage<Weight>) + inputBytes),
        stages_(reinterpret_cast<uint8_t*>(&control + 1) + warpIndex() * parameters.stages * stageBytes_),
        landed_(control.landed[warpIndex()]) {
    if (lane() < parameters.stages) landed_[lane()].initialize(parameters.bulkCopies ? 1 + kTileRows : kWarp);
    __syncwarp();
  }

  // `meanwhile` must make the inputs ready.
  template <typename Meanwhile>
  __device__ void start(Meanwhile meanwhile) {
    Place place;
#pragma unroll 1
    for (int stage = 0; stage < parameters_.stages && exists(next_); stage++, next_.advance(product_.depths)) {
      requestWeights(stage, next_);
    }
    meanwhile();
#pragma unroll 1
    for (int stage = 0; stage < parameters_.stages && exists(place); stage++, place.advance(product_.depths)) {
      requestInputs(stage, place);
    }
  }

  // Calls use(stage), then asks for another tile in its place.
  template <typename Use>
  __device__ void take(Use use) {
    landed_[cursor_.stage].wait(cursor_.parity);
    use(at(cursor_.stage));
    __syncwarp();
    if (exists(next_)) requestWeights(cursor_.stage, next_), requestInputs(cursor_.stage, next_);
    next_.advance(product_.depths);
    cursor_.advance(parameters_.stages);
  }

 private:
  __device__ bool exists(Place place) const { return place.row < product_.rows && place.depth < product_.depths; }
  __device__ Stage<Weight>& at(int stage) const {
    return *reinterpret_cast<Stage<Weight>*>(stages_ + stage * stageBytes_);
  }

  __device__ void copy(int stage, void* target, const uint8_t* source, int bytes, bool readOnce) const {
    if (!parameters_.bulkCopies) {
      for (int i = lane() * kChunkBytes; i < bytes; i += kWarp * kChunkBytes) {
        copyOrZero(sharedAddress(target) + i, source + i);
      }
    } else if (lane() == 0) {
      copyBulk(sharedAddress(target), source, bytes, landed_[stage], cachePolicy(readOnce));
    }
  }

  __device__ void requestWeights(int stage, Place place) const {
    const auto [rowTile, depthTile] = product_.locate(place);
    const auto& [weight, scales] = product_.stack;
    if (parameters_.bulkCopies && lane() == 0) landed_[stage].arriveExpecting(kTileBytesOf<Weight> + inputBytes_);
    copy(stage, at(stage).weights, tileAt(weight, rowTile, depthTile), kTileBytesOf<Weight>, true);
    if (!scales.values || lane() >= kTileRows) return;
    const int row = rowTile * kTileRows + lane();
    copyWord(sharedAddress(at(stage).scales + lane()),
             scaledByDepth(scales) ? depthScaleAt(scales, row, depthTile) : scales.values.template row<float>(0) + row);
  }

  __device__ void requestInputs(int stage, Place place) const {
    if (inputBytes_ > 0)
      copy(stage, at(stage).inputs, parameters_.inner + place.depth * inputBytes_, inputBytes_, false);
    if (!parameters_.bulkCopies || lane() < kTileRows) landed_[stage].arriveWhenCopiesLand();
  }

  const Parameters& parameters_;
  const Product& product_;
  const int inputBytes_, stageBytes_;
  uint8_t* const stages_;
  Barrier* const landed_;
  Place next_;
  RingCursor cursor_;
};

}  // namespace octavo::cuda::experts::streamed
