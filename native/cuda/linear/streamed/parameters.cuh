// What the parts of the streamed linear share.
#pragma once

#include "cuda/linear/kernels.h"
#include "cuda/linear/weight_tile.cuh"

namespace octavo::cuda::streamed {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kMaxStages = 8;
constexpr int kBatchTiles = 4;  // row tiles that share one load of the inputs

struct alignas(kChunkBytes) Control {
  float squares[kStreamedRows][kWarps];  // for each slot of the input windows
  float2 moments[kWarps];                // sums of inputs and of their squares
  Barrier landed[kMaxStages], taken[kMaxStages];
};

// One token's sums: a weight row and the one kRowGroup below it. The padding spreads tokens over the banks.
struct TokenSums {
  float2 pairs[kWarps][kBatchTiles][kRowGroup];
  float2 padding[4];
};

// Shared memory holds the ring, then the parts at these offsets.
struct Layout {
  int stages;
  int inputs, sums, norm, control;
};

struct Parameters {
  LinearOp op;
  Layout layout;
  int rows;
  bool bulkCopies;
  float outputFactor;
};

// A block's row tiles are interleaved with the other blocks', and are counted here from 0 to `tiles`. They come
// in this order: by batch of row tiles, then along K, then by row tile.
struct Share {
  int tiles, depthTiles;

  __device__ static int rowTile(int tile) { return blockIdx.x + tile * gridDim.x; }
};

// Tokens are counted in a power of two.
__device__ inline int tokenBitsOf(int rows) { return (rows > 1) + (rows > 2) + (rows > 4); }

__device__ inline int warpIndex() { return uniform(threadIdx.x / kWarp); }

}  // namespace octavo::cuda::streamed
