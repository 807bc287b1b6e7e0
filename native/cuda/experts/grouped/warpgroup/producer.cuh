// A warp that feeds the ring with some parts of each stage.
#pragma once

#include "cuda/experts/grouped/warpgroup/ring.cuh"
#include "cuda/linear/weight_tile.cuh"

namespace octavo::cuda::experts {

enum StagePart { kWeights = 1, kScales = 2, kInputs = 4, kWholeStage = 7 };

template <typename Weight, int kParts>
class Producer : Ring<Weight> {
  using Base = Ring<Weight>;
  using Base::parameters_, Base::product_, Base::barriers_, Base::depths_;

 public:
  __device__ explicit Producer(const Base& ring) : Base(ring) {}

  __device__ void run() const {
    // The ring would not wait for a warp with nothing to copy, which could then miss its phase.
    if (kParts == kScales && !hasScales()) return;
    if (kParts & kWeights) prefetchTensorMap(&parameters_.weightMap);
    RingCursor cursor;
    bool first = true;
    this->forEachTile([&](const Tile& tile) {
      // The ring fills with weights while the previous kernel still runs.
      const int early = first ? min(parameters_.stages, depths_) : 0;
#pragma unroll 1
      for (int stage = 0; stage < early; stage++) copyWeights(tile, stage, stage);
      if (first) awaitEarlierKernels();
      first = false;
#pragma unroll 1
      for (int depth = 0; depth < depths_; depth++, cursor.advance(parameters_.stages)) {
        if (depth >= early) {
          barriers_.empty[cursor.stage].wait(cursor.parity ^ 1);
          copyWeights(tile, depth, cursor.stage);
        }
        if (kParts & kInputs) copyInputs(tile, depth, cursor.stage);
        __syncwarp();  // a lane that fell two laps behind would miss its phase
      }
    });
    // A block must outlive the releases that cross the cluster.
#pragma unroll 1
    for (int stage = 0; stage < parameters_.stages; stage++, cursor.advance(parameters_.stages)) {
      barriers_.empty[cursor.stage].wait(cursor.parity ^ 1);
    }
  }

 private:
  __device__ bool hasScales() const { return std::is_same_v<Weight, f8> && parameters_.stageScales > 0; }

  __device__ void copyWeights(const Tile& tile, int depth, int stage) const {
    Barrier& full = barriers_.full[stage];
    if (kParts & kWeights && lane() == 0) {
      full.arriveExpecting(Base::kWeightBytes + tile.paddedSlots() * kTileRowBytes);
      constexpr int kBoxes = boxesOf(kTileBytesOf<Weight>),
                    kBoxWords = kTileBytesOf<Weight> / kBoxes / sizeof(uint64_t);
#pragma unroll
      for (int box = 0; box < kBoxes; box++) {
        copyBox(sharedAddress(this->weightsOf(stage)) + box * Base::kWeightBytes / kBoxes, &parameters_.weightMap,
                (depth * kBoxes + box) * kBoxWords, tile.stackRow / kTileRows, full, cachePolicy(tile.batch.alone));
      }
    }
    if (!(kParts & kScales) || !hasScales() || lane() >= parameters_.stageScales) return;
    const int spacing = parameters_.stageScales == kBlockRows ? 1 : kRowGroup;
#pragma unroll 1
    for (int i = lane(); i < parameters_.stageScales; i += kWarp) {
      copyWord(sharedAddress(this->scalesOf(stage) + i),
               depthScaleAt(product_.stack.scales, tile.stackRow + i * spacing, depth));
    }
    full.arriveWhenCopiesLand();
  }

  __device__ void copyInputs(const Tile& tile, int depth, int stage) const {
    if (lane() != 0) return;
    const uint32_t target = this->inputsOf(stage);
    const uint8_t* source = product_.inputs.slabs.run(depth, tile.batch.firstSlot);
    const int bytes = tile.paddedSlots() * kTileRowBytes, offset = blockIdx.x % 2 * bytes / 2;
    if (parameters_.sharers > 1) {
      copyBulkToPair(target + offset, source + offset, bytes / 2, barriers_.full[stage]);
    } else {
      copyBulk(target, source, bytes, barriers_.full[stage], cachePolicy(false));
    }
  }
};

}  // namespace octavo::cuda::experts
