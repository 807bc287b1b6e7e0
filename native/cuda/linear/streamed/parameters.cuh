// What the parts of the streamed linear share.
#pragma once

#include "cuda/linear/kernels.h"
#include "cuda/linear/weight_tile.cuh"

namespace octavo::cuda::streamed {

constexpr int kMultiplierWarps = 8;
constexpr int kBatchTiles = 3;  // row tiles that share one load of the inputs; a warp finishes each
constexpr int kMultipliers = kMultiplierWarps * kWarp, kFinishers = kBatchTiles * kWarp;
constexpr int kThreads = kWarp + kMultipliers + kFinishers;

constexpr int kMaxStages = 8;

// Named barriers.
enum Meeting { kNormStaged = 1, kMeasured, kSumsWritten, kSumsRead };

// For each slot of the windows, a part from each lane that loads it.
using MomentParts = float[kStreamedRows][4 * kMultiplierWarps];

struct alignas(kChunkBytes) Control {
  MomentParts squares, sums;  // of the inputs
  Barrier landed[kMaxStages], taken[kMaxStages];
  volatile bool begun;  // the earlier kernels have ended; it paces the ring, and orders nothing
};

// Shared memory holds the windows, the Control, and then the parts at these offsets.
struct Layout {
  int sums, norm, ring, stages;
};

struct Parameters {
  LinearOp op;
  Layout layout;
  int rows;
  int tokenBits;  // windows count the rows in a power of two
  int depthTiles;
  int rowTilesEach, blocksWithMore;
  bool bulkCopies;
  float outputFactor;
};

// A block's row tiles are interleaved with the other blocks', and are counted here from 0. They come in this order:
// by batch of row tiles, then along K, then by row tile.
__device__ inline int tileCount(const Parameters& parameters) {
  return parameters.rowTilesEach + (blockIdx.x < parameters.blocksWithMore);
}
__device__ inline int rowTileOf(int tile) { return blockIdx.x + tile * gridDim.x; }

__device__ inline int lane() { return threadIdx.x % kWarp; }

}  // namespace octavo::cuda::streamed
