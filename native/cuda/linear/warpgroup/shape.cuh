// What the host and the wgmma kernel agree on.
#pragma once

#include <cuda.h>

#include "cuda/linear/kernels.h"
#include "cuda/linear/warpgroup/output_tile.cuh"

namespace octavo::cuda {

constexpr int kMaxWarpgroupStages = 8;  // a deeper ring's first fill delays the running kernel

struct WarpgroupParameters {
  CUtensorMap weightMap, inputMap, residualMap, outputMap;
  LinearOp op;
  InputScales inputScales;
  int rows;
  int tileTokens;  // at most the kernel's. Tiles are cut to fit the rows, as copying from past the end is slow.
  int stages;
  int splits;   // blocks of a cluster that share one tile's K
  int sharers;  // blocks of a cluster that take neighbouring weights, and each copy a part of the tokens for all
  float outputFactor;
  int workingBlocks;  // any others only hold their place
};

struct WarpgroupBarriers {
  Barrier full[kMaxWarpgroupStages], empty[kMaxWarpgroupStages];
  Barrier outputReady[2], partsLanded[2];  // for each consumer
};

// Shared memory holds the ring's operands, the output tiles, token scales, then the barriers.
struct TileShape {
  int groups, tokens;

  OCTAVO_SHARED constexpr int rows() const { return groups * kWarpgroupRows; }
  OCTAVO_SHARED constexpr int weightBytes() const { return rows() * kTileRowBytes; }
  OCTAVO_SHARED constexpr int stageBytes() const { return (rows() + tokens) * kTileRowBytes; }
  OCTAVO_SHARED constexpr int scaleBytes() const { return tokens * sizeof(float); }
  OCTAVO_SHARED constexpr int partBytes() const { return kWarpgroupRows * tokens * sizeof(float); }
  OCTAVO_SHARED int outputBytes(const LinearOp& op) const { return tokens * outputTileRowBytes(op); }
  OCTAVO_SHARED int fixedBytes(const LinearOp& op) const {
    return groups * (outputBytes(op) + scaleBytes()) + sizeof(WarpgroupBarriers);
  }
  // Registers move between whole warpgroups, so wide consumers need a whole one to take them from.
  OCTAVO_SHARED constexpr bool borrowsRegisters() const { return groups > 1 && tokens > 128; }
  OCTAVO_SHARED constexpr int threads() const {
    return groups * kWarpgroup + (borrowsRegisters() ? kWarpgroup : kWarp);
  }
  // Small tiles leave room for the next kernel to start loading its weights.
  OCTAVO_SHARED constexpr int blocksPerMultiprocessor() const { return groups * tokens <= 64 ? 2 : 1; }
};

struct Tile {
  int firstRow, firstToken;

  // The first of this consumer thread's two.
  __device__ int weightRow() const { return firstRow + threadIdx.x / kWarp * kTileRows + threadIdx.x % kWarp / 4; }
};

__device__ inline bool leadsGroup() { return threadIdx.x % kWarpgroup == 0; }

}  // namespace octavo::cuda
