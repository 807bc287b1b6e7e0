// What the host and the wgmma kernel agree on.
#pragma once

#include <cuda.h>

#include "cuda/linear/kernels.h"
#include "cuda/linear/warpgroup/decoders.cuh"
#include "cuda/linear/warpgroup/output_tile.cuh"

namespace octavo::cuda {

constexpr int kMaxRingTileBytes = 8 * kTileBytes;  // a deeper ring's first fill delays the running kernel
constexpr int kMaxWarpgroupStages = kMaxRingTileBytes / sizeof(Fp4);
constexpr int kPieceTokens = 64;  // the epilogue takes this many at a time
constexpr int kMaxConsumers = 2;

struct WarpgroupParameters {
  CUtensorMap weightMap, inputMap, residualMap, outputMap;
  LinearOp op;
  InputScales inputScales;
  int rows;
  int tileTokens;  // at most the kernel's. Tiles are cut to fit the rows, as copying from past the end is slow.
  int stages;
  bool outputsInRing;  // in place of tiles of their own, which leaves room for more stages
  bool storesPieces;   // a tile leaves as it is written, which frees its stage sooner
  int leadStages;      // if not 0, the next kernel starts only when this many are left to ask for
  int splits;          // blocks of a cluster that share one tile's K
  int sharers;         // blocks of a cluster that take neighbouring weights, and each copy a part of the tokens for all
  float sumFactor, outputFactor;
  int workingBlocks;  // any others only hold their place
};

struct WarpgroupBarriers {
  Barrier full[kMaxWarpgroupStages], empty[kMaxWarpgroupStages];
  Barrier outputReady[kMaxConsumers], partsLanded[kMaxConsumers];
};

// Shared memory, in order.
struct SharedParts {
  uint8_t* ring;
  uint8_t* outputTiles;
  float* tokenScales;  // for each consumer
  WarpgroupBarriers* barriers;
  // No linear has both.
  float* inputRatios;  // for each stage, if the input has vector scales
  Fp4Table* fp4Table;
};

struct TileShape {
  int groups, tokens;
  int tileBytes;  // of the weights' layout

  OCTAVO_SHARED constexpr int rows() const { return groups * kWarpgroupRows; }
  OCTAVO_SHARED constexpr int weightBytes() const { return rows() / kTileRows * tileBytes; }
  // A box is at most kTileBytes wide, so larger tiles come as all their first halves, then all their second halves.
  OCTAVO_SHARED constexpr int weightBoxes() const { return ceilDivide(tileBytes, kTileBytes); }
  OCTAVO_SHARED constexpr int inputOffset() const { return roundUp(weightBytes(), 8 * kTileRowBytes); }
  OCTAVO_SHARED constexpr int stageBytes() const { return inputOffset() + tokens * kTileRowBytes; }
  OCTAVO_SHARED constexpr int scaleBytes() const { return tokens * sizeof(float); }
  OCTAVO_SHARED constexpr int partBytes() const { return kWarpgroupRows * tokens * sizeof(float); }
  OCTAVO_SHARED int outputBytes(const LinearOp& op) const { return tokens * outputTileRowBytes(op); }
  int sharedBytes(const LinearOp& op, int stages, bool outputsInRing) const {
    const int ratioBytes = op.quantize.granularity == InputQuantization::vector ? scaleBytes() : 0;
    return stages * (stageBytes() + ratioBytes) + groups * ((outputsInRing ? 0 : outputBytes(op)) + scaleBytes()) +
           sizeof(WarpgroupBarriers) + (op.weight.dtype == DType::fp4 ? sizeof(Fp4Table) : 0);
  }
  __device__ SharedParts divide(uint8_t* memory, const WarpgroupParameters& parameters) const {
    uint8_t* const outputTiles = memory + parameters.stages * stageBytes();
    const int allOutputBytes = parameters.outputsInRing ? 0 : groups * outputBytes(parameters.op);
    float* const tokenScales = reinterpret_cast<float*>(outputTiles + allOutputBytes);
    auto* const barriers = reinterpret_cast<WarpgroupBarriers*>(tokenScales + groups * tokens);
    return {memory,
            outputTiles,
            tokenScales,
            barriers,
            reinterpret_cast<float*>(barriers + 1),
            reinterpret_cast<Fp4Table*>(barriers + 1)};
  }
  OCTAVO_SHARED constexpr bool wide() const { return tokens > 128; }
  // Registers move between whole warpgroups, so wide consumers need a whole one to take them from.
  OCTAVO_SHARED constexpr int threads() const { return groups * kWarpgroup + (wide() ? kWarpgroup : kWarp); }
  // Small tiles leave room for the next kernel to start loading its weights.
  OCTAVO_SHARED constexpr int blocksPerMultiprocessor() const { return groups * tokens <= 64 ? 2 : 1; }
};

struct DepthRange {
  int first, end;
};

struct Tile {
  int firstRow, firstToken;

  // The first of this consumer thread's two.
  __device__ int weightRow() const { return firstRow + threadIdx.x / kWarp * kTileRows + threadIdx.x % kWarp / 4; }
};

__device__ inline bool leadsGroup() { return threadIdx.x % kWarpgroup == 0; }

}  // namespace octavo::cuda
