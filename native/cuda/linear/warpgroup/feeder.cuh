// How the ring is filled. One thread asks for the weights, which wait for no kernel, and another for the inputs. A
// narrow tile's stage is multiplied in less time than one thread takes to ask for both.
#pragma once

#include "cuda/linear/warpgroup/block_work.cuh"
#include "cuda/linear/warpgroup/tile_writer.cuh"

namespace octavo::cuda {

constexpr int kFeeders = 2;

template <TileShape kShape, bool kScaledByDepth>
class Feeder {
 public:
  __device__ Feeder(const WarpgroupParameters& parameters, const SharedParts& memory, const BlockWork& work)
      : parameters_(parameters), memory_(memory), barriers_(*memory.barriers), work_(work) {}

  __device__ void feedWeights() {
    const uint64_t policy = cachePolicy(parameters_.weightsLeaveFirst);
    const auto fill = [&](Tile tile, int depth, int stage) {
      constexpr int kBoxes = boxesOf(kShape.tileBytes), kBoxWords = kShape.tileBytes / kBoxes / sizeof(uint64_t);
      barriers_.full[stage].arriveExpecting(kShape.weightBytes());
#pragma unroll
      for (int box = 0; box < kBoxes; box++) {
        copyBox(stageAddress(stage) + box * kShape.weightBytes() / kBoxes, &parameters_.weightMap,
                (depth * kBoxes + box) * kBoxWords, tile.firstRow / kTileRows, barriers_.full[stage], policy);
      }
      if (tile.last && work_.depths.end - depth <= parameters_.leadStages) letNextKernelStart();
    };
    // At memory's pace: all at once, these would queue ahead of everything that earlier kernels still have to read.
    const auto firstLap = [&](Tile tile, int stages) {
      const uint32_t start = clock();
#pragma unroll 1
      for (int stage = 0; stage < stages; stage++) {
        while (int(uint32_t(clock()) - start) < (stage - kUnpacedStages) * parameters_.stageCycles) continue;
        fill(tile, work_.depths.first + stage, stage);
      }
    };
    feed(firstLap, fill, [&](Tile, int, int stage) { barriers_.full[stage].arrive(); });
  }

  __device__ void feedInputs() {
    const LinearOp& op = parameters_.op;
    const uint64_t policy = cachePolicy(false);
    const bool byVector = kScaledByDepth && op.quantize.granularity == InputQuantization::vector;
    const int ratioBytes = byVector ? parameters_.tileTokens * sizeof(float) : 0;
    const int ownToken = work_.sharer * parameters_.tileTokens / 2;
    const auto fill = [&](Tile tile, int depth, int stage) {
      const uint32_t target = stageAddress(stage) + kShape.inputOffset() + ownToken * kTileRowBytes;
      Barrier& full = barriers_.full[stage];
      full.arriveExpecting(parameters_.tileTokens * kTileRowBytes + ratioBytes);
      if (parameters_.sharers > 1) {
        copyBoxToPair(target, &parameters_.inputMap, depth * kTileRowBytes, tile.firstToken + ownToken, full);
      } else {
        copyBox(target, &parameters_.inputMap, depth * kTileRowBytes, tile.firstToken, full, policy);
      }
      if (byVector) {
        const size_t first = vectorScaleIndex(op.input, depth + 1 < work_.depths.end, depth, tile.firstToken);
        copyBulk(sharedAddress(memory_.inputRatios + stage * kShape.tokens), parameters_.inputScales + first,
                 ratioBytes, full, policy);
      }
    };
    const auto firstLap = [&](Tile tile, int stages) {
      awaitEarlierKernels();
#pragma unroll 1
      for (int stage = 0; stage < stages; stage++) fill(tile, work_.depths.first + stage, stage);
    };
    feed(firstLap, fill, [&](Tile tile, int group, int stage) {
      fetchResidual(parameters_, tile, group, stageAddress(stage), barriers_.full[stage]);
    });
    // A release that crosses the cluster can lag by microseconds, and faults if it finds its block gone.
#pragma unroll 1
    for (int stage = 0; stage < parameters_.stages; stage++) takeStage();
  }

 private:
  static constexpr int kUnpacedStages = 2;

  __device__ uint32_t stageAddress(int stage) const {
    return sharedAddress(memory_.ring) + stage * kShape.stageBytes();
  }

  __device__ int takeStage() {
    const int stage = cursor_.stage;
    barriers_.empty[stage].wait(cursor_.parity ^ 1);
    cursor_.advance(parameters_.stages);
    return stage;
  }

  // firstLap(tile, stages) fills the stages that are free from the start. As the rest come free, they go to
  // fill(tile, depth, stage), or to lend(tile, group, stage) if they are to take a consumer's outputs.
  template <typename FirstLap, typename Fill, typename Lend>
  __device__ void feed(FirstLap firstLap, Fill fill, Lend lend) {
    int early = min(parameters_.stages, work_.depths.end - work_.depths.first);
    cursor_.stage = early - 1, cursor_.advance(parameters_.stages);
    work_.forEachTile([&](Tile tile) {
      if (early > 0) firstLap(tile, early);
#pragma unroll 1
      for (int depth = work_.depths.first + early; depth < work_.depths.end; depth++) fill(tile, depth, takeStage());
      early = 0;
#pragma unroll 1
      for (int group = 0; kShape.wide() && parameters_.outputsInRing && group < kShape.groups; group++) {
        lend(tile, group, takeStage());
      }
    });
  }

  const WarpgroupParameters& parameters_;
  const SharedParts memory_;
  WarpgroupBarriers& barriers_;
  const BlockWork work_;
  RingCursor cursor_;
};

}  // namespace octavo::cuda
