// A warp that multiplies every eighth depth tile of the block's row tiles. A round is one depth tile of each row tile
// of a batch.
//
// It keeps the next tile decoded, the first one even before the previous kernel ends. Its sums stay in shared memory,
// so that one copy of the loop serves every tile of a batch: a small step waits for its instructions to arrive.
#pragma once

#include "cuda/linear/streamed/finisher.cuh"
#include "cuda/linear/streamed/weight_ring.cuh"

namespace octavo::cuda::streamed {

template <typename Weight, bool kScaledByDepth, bool kLayerNorm>
class Multiplier {
  using Tile = WeightTile<Weight>;
  using Ring = WeightRing<Weight, kScaledByDepth>;
  using Inputs = InputWindow<Weight>;

 public:
  __device__ Multiplier(const Parameters& parameters, int warp, Control& control, uint8_t* memory)
      : parameters_(parameters),
        warp_(warp),
        rounds_(ceilDivide<unsigned>(parameters.depthTiles, kMultiplierWarps)),
        ring_(parameters, control, memory),
        inputs_(parameters, warp, memory),
        norm_(parameters, warp, control, memory),
        batchSums_(parameters, memory) {}

  __device__ void run() {
    const int tiles = tileCount(parameters_);
    if (tiles == 0) return;
    syncThreads(kNormStaged, kMultipliers);
    decode(take(0));
    awaitEarlierKernels();
    inputs_.request(0);
    norm_.measure(inputs_, rounds_);
#pragma unroll 1
    for (int left = tiles; left > 0; left -= kBatchTiles) {
      const bool firstBatch = left == tiles, lastBatch = left <= kBatchTiles;
      if (!firstBatch) syncThreads(kSumsRead, kMultipliers + kFinishers);
#pragma unroll 1
      for (int round = 0; round < rounds_; round++) {
        if ((round & inputs_.rounds() - 1) == 0) moveWindow(round, firstBatch, lastBatch);
        multiplyRound(round, min(left, kBatchTiles), lastBatch);
      }
      arriveAt(kSumsWritten, kMultipliers + kFinishers);
    }
  }

 private:
  // A window that covers all of K serves every batch.
  __device__ void moveWindow(int round, bool firstBatch, bool lastBatch) {
    const bool several = inputs_.rounds() < rounds_;
    if (!firstBatch && !several) return;
    const int next = round + inputs_.rounds();
    norm_.apply(inputs_.loaded, inputs_.column(round), firstBatch, next >= rounds_);
    inputs_.deal();
    if (next < rounds_ || (several && !lastBatch)) inputs_.request(next < rounds_ ? next : 0);
  }

  __device__ void multiplyRound(int round, int tiles, bool lastBatch) {
    typename Inputs::Chunks operands;
    inputs_.read(round, operands);
    const int nextRound = round + 1 < rounds_ ? round + 1 : 0, lastTile = lastBatch && nextRound == 0 ? tiles - 1 : -1;
#pragma unroll 1
    for (int tile = 0; tile < tiles; tile++) {
      BatchSums::Four sums{};
      if (round > 0) batchSums_.load(tile, warp_, sums);
      if (tile == lastTile) {
        multiplyAdd(sums, operands);
        return batchSums_.store(tile, warp_, sums);
      }
      const auto next = take(tile + 1 < tiles ? round : nextRound);
      multiplyAdd(sums, operands);
      decode(next);
      batchSums_.store(tile, warp_, sums);
    }
  }

  // Past the end of K the warp's inputs are zeros, and it takes the first warp's tile, which is at least valid.
  __device__ Ring::Taken take(int round) {
    return ring_.take(round * kMultiplierWarps + warp_ < parameters_.depthTiles ? warp_ : 0);
  }

  __device__ void decode(const Ring::Taken& taken) {
#pragma unroll
    for (int part = 0; part < Tile::kParts; part++) parts_[part] = taken.tile.decode(part);
    scales_ = taken.scales;
  }

  // Where the sums need no scale, they and `others` are two chains, which halves the latency.
  __device__ void multiplyAdd(BatchSums::Four& sums, const Inputs::Chunks& operands) const {
    float others[4] = {};
#pragma unroll
    for (int part = 0; part < Tile::kParts; part++) {
      parts_[part].multiplyAdd(kScaledByDepth || part % 2 ? others : sums.values, operands[part]);
    }
    addScaled(sums.values, others, scales_);
  }

  const Parameters& parameters_;
  const int warp_, rounds_;
  Ring ring_;
  Inputs inputs_;
  FusedNorm<Weight, kLayerNorm> norm_;
  const BatchSums batchSums_;
  Tile::Part parts_[Tile::kParts];
  float2 scales_;
};

}  // namespace octavo::cuda::streamed
