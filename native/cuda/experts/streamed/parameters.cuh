// What the parts of the streamed experts share.
#pragma once

#include "cuda/experts/kernels.h"
#include "cuda/experts/routing.cuh"
#include "cuda/linear/weight_tile.cuh"

namespace octavo::cuda::experts::streamed {

constexpr int kWarps = kStreamedRows;  // one routes each token
constexpr int kThreads = kWarps * kWarp;
constexpr int kMostStages = 8;
constexpr int kMostVisits = kStreamedRows * kMostPicks;

// The members that any token picked, in order.
struct Visits {
  uint32_t picked[ceilDivide(kMostMembers, kWarp)];
  int count;
  uint16_t members[kMostVisits];
  float weights[kMostVisits][kStreamedRows];  // zero for a token that did not pick it
};

struct alignas(kTileRowBytes) Control {
  float4 parts[2][kWarps][kWarp];  // each warp's sums of a row tile; row tiles use the two in turn
  Visits visits;
  float squares[kStreamedRows][kWarps];
  Barrier landed[kWarps][kMostStages];
};

// The inputs that one depth tile of Weight multiplies: bf16 [token][chunk]. The four lanes of a token read side by
// side, and the next token's on the other banks.
template <typename Weight>
struct InputTile {
  using Tile = WeightTile<Weight>;
  static constexpr int kChunks = Tile::kColumns / 8;
  // Inputs are multiplied by this, and sums by kUnboost.
  static constexpr float kBoost = Tile::kWidened ? kPartnerBoost : 1;
  static constexpr float kUnboost = Tile::kWidened ? kWidenedShrink / kPartnerBoost : 1;

  OCTAVO_SHARED static int bytes(int rows) { return rows * kChunks * kChunkBytes; }
  __device__ static int offsetOf(int token, int place) {
    return (token * kChunks + (place ^ token % 2 * 4)) * kChunkBytes;
  }
  // In a run of these tiles.
  __device__ static int offsetOfColumn(int rows, int token, int column) {
    return column / Tile::kColumns * bytes(rows) + offsetOf(token, Tile::placeOf(column / 8 % kChunks)) +
           column % 8 * sizeof(bf16);
  }
};

// Shared memory holds the control, the ring, then the first product's input tiles.
struct Parameters {
  ExpertsOp op;
  const Step* step;
  uint8_t* inner;  // the second product's input tiles, for one visit after another
  int rows;
  int stages;
  bool bulkCopies;
};

__device__ inline int warpIndex() { return uniform(threadIdx.x / kWarp); }

}  // namespace octavo::cuda::experts::streamed
