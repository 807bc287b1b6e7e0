// What the parts of the streamed experts share.
#pragma once

#include "cuda/experts/kernels.h"
#include "cuda/experts/routing.cuh"
#include "cuda/linear/weight_tile.cuh"

namespace octavo::cuda::experts::streamed {

// A block's first warps each route a token, and then multiply. Two more feed them, since asking for a stage takes
// longer than memory needs to deliver one of FP4. The last finishes their sums.
constexpr int kMultipliers = kStreamedRows;
constexpr int kFeeders = 2;
constexpr int kFinisher = kMultipliers + kFeeders;
constexpr int kThreads = (kFinisher + 1) * kWarp;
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
  float4 parts[2][kMultipliers][kWarp];  // each warp's sums of a row tile; row tiles use the two in turn
  Visits visits;
  float squares[kStreamedRows][kMultipliers];
  Barrier full[kMostStages], empty[kMostStages], partsFull[2], partsEmpty[2];
};

// A tile for each multiplier. Only the second product's inputs travel with their weights.
template <typename Weight>
struct Stage {
  alignas(kTileRowBytes) uint8_t weights[kMultipliers][kTileBytesOf<Weight>];
  float scales[kMultipliers][kTileRows];
  uint8_t inputs[];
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
  OCTAVO_SHARED static int count(int columns) { return ceilDivide(columns, Tile::kColumns); }
  __device__ static int offsetOf(unsigned token, int place) {
    return (token * kChunks + (place ^ token % 2 * 4)) * kChunkBytes;
  }
  // In a run of these tiles.
  __device__ static bf16* at(uint8_t* tiles, int rows, int token, unsigned column) {
    const int offset = column / Tile::kColumns * bytes(rows) + offsetOf(token, Tile::placeOf(column / 8 % kChunks));
    return reinterpret_cast<bf16*>(tiles + offset) + column % 8;
  }
};

// Shared memory holds the control, the ring, then the first product's input tiles.
struct Parameters {
  ExpertsOp op;
  const Step* step;
  int* requested;  // for each block, whether the first product has asked for all its weights
  uint8_t* inner;  // the second product's input tiles, for one visit after another
  int rows;
  int stages;
  bool bulkCopies;
};

}  // namespace octavo::cuda::experts::streamed
