// What the host and the wgmma kernel agree on.
#pragma once

#include <cuda.h>

#include "cuda/linear/kernels.h"
#include "cuda/linear/warpgroup/decoders.cuh"
#include "cuda/linear/warpgroup/output_tile.cuh"
#include "cuda/linear/warpgroup/weight_boxes.cuh"

namespace octavo::cuda {

constexpr int kMaxWarpgroupStages = 20;
constexpr int kMaxConsumers = 2;
constexpr int kMaxSplits = 4;

// A span is the weight rows that a cluster takes at once.
struct WarpgroupParameters {
  CUtensorMap weightMap, inputMap, residualMap, outputMap;
  int clusters;
  int splits;   // blocks of a cluster that share one tile's K
  int sharers;  // blocks of a cluster that take neighbouring weights, and each copy a part of the tokens for all
  int depthBounds[kMaxSplits + 1];
  int weightSpans, tokenTiles, bandTiles;
  int tileTokens;  // at most the kernel's. Tiles are cut to fit the rows, as copying from past the end is slow.
  int stages;
  int stageCycles;         // between the copies that first fill the ring
  int leadStages;          // if not 0, the next kernel starts only when this many are left to ask for
  bool outputsInRing;      // in place of tiles of their own, which leaves room for more stages
  bool weightsLeaveFirst;  // from L2
  int rows;
  float sumFactor, outputFactor;
  InputScales inputScales;
  LinearOp op;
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
  int stagesIn(int bytes, const LinearOp& op, bool outputsInRing) const {
    const int fixedBytes = sharedBytes(op, 0, outputsInRing);
    return std::min(kMaxWarpgroupStages, (bytes - fixedBytes) / (sharedBytes(op, 1, outputsInRing) - fixedBytes));
  }
  // A block that finishes a split K receives the others' parts in its ring.
  int stagesForParts(int splits) const { return ceilDivide((splits - 1) * partBytes(), stageBytes()); }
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
  OCTAVO_SHARED constexpr int threads() const { return groups * kWarpgroup + (wide() ? kWarpgroup : 2 * kWarp); }
  // Small tiles leave registers for the next kernel, which can start beside a short ring.
  OCTAVO_SHARED constexpr int blocksPerMultiprocessor() const { return groups * tokens <= 64 ? 2 : 1; }
};

struct DepthRange {
  int first, end;
};

struct Tile {
  int firstRow, firstToken;
  bool last;  // of its block

  // The first of this consumer thread's two.
  __device__ int weightRow() const { return firstRow + threadIdx.x / kWarp * kTileRows + threadIdx.x % kWarp / 4; }
};

// True in one lane. The compiler then knows that the lane is alone, and keeps what its copies need in uniform
// registers.
__device__ inline bool electOne() {
  int elected = 0;
  HOPPER_ASM("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Counts towards meetCluster() without waiting.
__device__ inline void arriveAtCluster() { HOPPER_ASM("barrier.cluster.arrive.relaxed;" :: : "memory"); }

__device__ inline bool leadsGroup() { return threadIdx.x % kWarpgroup == 0; }

}  // namespace octavo::cuda
