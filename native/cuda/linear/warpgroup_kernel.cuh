// A linear of many rows on Hopper's wgmma.
//
// Weights are the 64-row operand and tokens the other, so few tokens waste nothing. One thread feeds a ring by
// bulk copies, and each consumer warpgroup owns 64 weight rows. Blocks are persistent, unless a cluster splits K.
#pragma once

#include <cuda.h>

#include "cuda/linear/epilogue.cuh"
#include "cuda/linear/kernels.h"
#include "cuda/linear/output_tile.cuh"
#include "cuda/linear/weight_tile.cuh"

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

template <typename Element, int kGroups, int kTokens, bool kBlockScaled>
class WarpgroupGemm {
 public:
  OCTAVO_SHARED static constexpr TileShape shape() { return {kGroups, kTokens}; }

  __device__ WarpgroupGemm(const WarpgroupParameters& parameters, uint8_t* memory)
      : parameters_(parameters),
        op_(parameters.op),
        ring_(memory),
        outputs_(memory + parameters.stages * shape().stageBytes()),
        scales_(reinterpret_cast<float*>(outputs_ + kGroups * shape().outputBytes(op_))),
        barriers_(*reinterpret_cast<WarpgroupBarriers*>(scales_ + kGroups * kTokens)),
        clusterSize_(parameters.splits * parameters.sharers),
        split_(blockIdx.x % parameters.splits),
        weightSpans_(ceilDivide(op_.weight.rows, shape().rows() * parameters.sharers)),
        tokenTiles_(ceilDivide(parameters.rows, parameters.tileTokens)) {
    const int depthTiles = tilesAlongK(op_.weight.dtype, op_.weight.columns);
    firstDepth_ = depthTiles * split_ / parameters.splits;
    endDepth_ = depthTiles * (split_ + 1) / parameters.splits;
    outputDepth_ = finishesGroup() ? (firstDepth_ + endDepth_) / 2 : -1;
  }

  __device__ void run() {
    if (threadIdx.x < parameters_.stages) {
      barriers_.full[threadIdx.x].initialize(1);
      barriers_.empty[threadIdx.x].initialize(kGroups * 4 * parameters_.sharers);
    }
    if (threadIdx.x < kGroups) {
      barriers_.outputReady[threadIdx.x].initialize(1);
      barriers_.partsLanded[threadIdx.x].initialize(1);
    }
    __syncthreads();
    if (parameters_.sharers > 1) meetCluster();
    letNextKernelStart();
    if (group_ == kGroups) {
      if constexpr (shape().borrowsRegisters()) shrinkRegisters<40>();
      if (threadIdx.x == kGroups * kWarpgroup) produce();
    } else {
      if constexpr (shape().borrowsRegisters()) growRegisters<232>();
      consume();
    }
  }

 private:
  static constexpr int kRuns = kTokens / 8;
  static constexpr int kPieceRuns = kRuns < 8 ? kRuns : 8;
  using Sums = float[kRuns][4];
  using Piece = float[kPieceRuns][4];
  struct Tile {
    int firstRow, firstToken;
  };

  // Tokens vary fastest, within bands that L2 can keep while the weights go by.
  template <typename Visit>
  __device__ void forEachTile(Visit visit) const {
    constexpr int kBandTiles = ceilDivide(4096, kTokens);
#pragma unroll 1
    for (int index = blockIdx.x / clusterSize_; index < weightSpans_ * tokenTiles_;
         index += parameters_.workingBlocks / clusterSize_) {
      const int bandStart = index / (kBandTiles * weightSpans_) * kBandTiles;
      const int bandTiles = min(kBandTiles, tokenTiles_ - bandStart), inBand = index - bandStart * weightSpans_;
      const int weightTile = inBand / bandTiles * parameters_.sharers + sharer();
      visit(Tile{weightTile * shape().rows(), (bandStart + inBand % bandTiles) * parameters_.tileTokens});
    }
  }

  __device__ uint32_t stageAddress(int stage) const { return sharedAddress(ring_) + stage * shape().stageBytes(); }

  __device__ void produce() const {
    prefetchTensorMap(&parameters_.inputMap);
    const uint64_t weightPolicy = cachePolicy(true), inputPolicy = cachePolicy(false);
    const auto copyWeights = [&](Tile tile, int depth, int stage) {
      barriers_.full[stage].arriveExpecting(shape().weightBytes() + parameters_.tileTokens * kTileRowBytes);
      copyBox(stageAddress(stage), &parameters_.weightMap, depth * (kTileBytes / sizeof(uint64_t)),
              tile.firstRow / kTileRows, barriers_.full[stage], weightPolicy);
    };
    const auto copyInputs = [&](Tile tile, int depth, int stage) {
      const uint32_t target = stageAddress(stage) + shape().weightBytes();
      Barrier& full = barriers_.full[stage];
      if (parameters_.sharers > 1) {
        const int half = sharer() * parameters_.tileTokens / 2;
        copyBoxToPair(target + half * kTileRowBytes, &parameters_.inputMap, depth * kTileRowBytes,
                      tile.firstToken + half, full);
      } else {
        copyBox(target, &parameters_.inputMap, depth * kTileRowBytes, tile.firstToken, full, inputPolicy);
      }
    };

    RingCursor cursor;
    bool first = true;
    forEachTile([&](Tile tile) {
      // The ring fills with weights while the previous kernel still runs.
      const int early = first ? min(parameters_.stages, endDepth_ - firstDepth_) : 0;
#pragma unroll 1
      for (int stage = 0; stage < early; stage++) copyWeights(tile, firstDepth_ + stage, stage);
      if (first) awaitEarlierKernels();
      first = false;
#pragma unroll 1
      for (int depth = firstDepth_; depth < endDepth_; depth++, cursor.advance(parameters_.stages)) {
        if (depth - firstDepth_ >= early) {
          barriers_.empty[cursor.stage].wait(cursor.parity ^ 1);
          copyWeights(tile, depth, cursor.stage);
        }
        copyInputs(tile, depth, cursor.stage);
      }
    });
    // A release that crosses the cluster can lag by microseconds, and faults if it finds its block gone.
#pragma unroll 1
    for (int stage = 0; stage < parameters_.stages; stage++, cursor.advance(parameters_.stages)) {
      barriers_.empty[cursor.stage].wait(cursor.parity ^ 1);
    }
  }

  __device__ void startProducts(Sums& sums, int stage, bool accumulate) const {
    const Operand a = weights_ + stage * shape().stageBytes();
    const Operand b = inputs_ + stage * shape().stageBytes();
    beginProducts();
#pragma unroll
    for (int byte = 0; byte < kTileRowBytes; byte += kProductDepthBytes) {
      multiplyAsync<Element>(sums, a + byte, b + byte, accumulate || byte > 0);
    }
    commitProducts();
  }

  __device__ void release(int stage, bool really = true) const {
    arriveAcrossCluster(firstEmpty_ + stage * sizeof(Barrier), releases_ && really);
  }

  __device__ void accumulate(Tile tile, Sums& sums, RingCursor& cursor) const {
    int previous = 0;
#pragma unroll 1
    for (int depth = firstDepth_; depth < endDepth_; depth++, cursor.advance(parameters_.stages)) {
      barriers_.full[cursor.stage].wait(cursor.parity);
      startProducts(sums, cursor.stage, depth > firstDepth_);
      awaitProducts<1>();
      release(previous, depth > firstDepth_);
      previous = cursor.stage;
      if (depth == outputDepth_) prepareOutput(tile);
    }
    awaitProducts<0>();
    pin(sums);
    release(previous);
  }

  // The sums stay in the tensor cores' registers, in units of the current depth tile's scale, and are rescaled
  // between depth tiles. Adding scaled products instead takes twice the registers, and so a narrower tile.
  template <typename Start>
  __device__ void accumulateBlocks(Tile tile, Sums& sums, RingCursor& cursor, Start start) const {
    // The warp's lanes hold its two rows of scales for kAhead depth tiles, and ask for them that much earlier.
    constexpr int kAhead = kWarp / 2;
    const float* scales =
        op_.scales.values.row<float>(min(weightRowOf(tile), op_.weight.rows - 1) / kTileRows * 2 + threadIdx.x % 2);
    const auto scaleAt = [&](int depth) { return depth < endDepth_ ? scales[depth] : 1; };
    const auto loadPair = [&](int first) {
      const int depth = first + threadIdx.x % kWarp / 2;
      return float2{scaleAt(depth), scaleAt(depth + 1)};
    };
    // A block of zeros may have a scale of zero, which cannot be a unit.
    const auto unit = [](float scale) { return fabsf(scale) < 1e-20f ? 1e-20f : scale; };

    float2 ahead = loadPair(firstDepth_);
    barriers_.full[cursor.stage].wait(cursor.parity);
#pragma unroll 1
    for (int first = firstDepth_; first < endDepth_; first += kAhead) {
      const float ratio = unit(ahead.x) * fastReciprocal(unit(ahead.y));
      ahead = loadPair(first + kAhead);
#pragma unroll 1
      for (int depth = first; depth < min(first + kAhead, endDepth_); depth++) {
        start([&] { startProducts(sums, cursor.stage, depth > firstDepth_); });
        // All else that a turn needs happens while its products run.
        const float low = __shfl_sync(kAllLanes, ratio, 2 * (depth - first)),
                    high = __shfl_sync(kAllLanes, ratio, 2 * (depth - first) + 1);
        if (depth == outputDepth_) prepareOutput(tile);
        const int stage = cursor.stage;
        cursor.advance(parameters_.stages);
        if (depth + 1 < endDepth_) barriers_.full[cursor.stage].wait(cursor.parity);
        awaitProducts<0>();
        pin(sums);
        release(stage);
#pragma unroll
        for (int i = 0; i < 4 * kRuns; i++) sums[i / 4][i % 4] *= i % 4 < 2 ? low : high;
        pin(sums);
      }
    }
  }

  // Fetches what the epilogue needs.
  __device__ void prepareOutput(Tile tile) const {
    if (!leadsGroup()) return;
    awaitStoresRead();
    Barrier& ready = barriers_.outputReady[group()];
    ready.arriveExpecting((op_.residual ? parameters_.tileTokens * outputRowBytes_ : 0) +
                          (scaledByToken() ? shape().scaleBytes() : 0));
    if (op_.residual) {
      copyBox(sharedAddress(outputTile()), &parameters_.residualMap, outputByte(tile), tile.firstToken, ready,
              cachePolicy(false));
    }
    if (scaledByToken()) {
      copyBulk(sharedAddress(tokenScales()), parameters_.inputScales + tile.firstToken, shape().scaleBytes(), ready,
               cachePolicy(false));
    }
    if (outputRowBytes_ > 0) prefetchTensorMap(&parameters_.outputMap);
  }

  // Block g of the cluster finishes consumer g. A block that splits K has only this tile, so its ring is then free to
  // receive the other blocks' parts.
  __device__ void gatherSplits(Sums& sums) const {
    const int others = parameters_.splits - 1, finisher = group();
    Barrier& landed = barriers_.partsLanded[group()];
    float4* const parts = reinterpret_cast<float4*>(ring_) + threadIdx.x % kWarpgroup;
    meetCluster();
    if (!finishesGroup()) {
      const int slot = split_ - (split_ > finisher);
      const uint32_t target = inClusterBlock(sharedAddress(parts + slot * kRuns * kWarpgroup), finisher);
#pragma unroll
      for (int run = 0; run < kRuns; run++) {
        sendAcrossCluster(target + run * kWarpgroup * sizeof(float4), sums[run],
                          inClusterBlock(landed.address(), finisher));
      }
      return meetCluster();  // stays while its parts travel: the finishers arrive by exiting
    }
    if (leadsGroup()) landed.arriveExpecting(others * shape().partBytes());
    landed.wait(0);
#pragma unroll 1
    for (int slot = 0; slot < others; slot++) {
#pragma unroll
      for (int run = 0; run < kRuns; run++) {
        const float4 part = parts[(slot * kRuns + run) * kWarpgroup];
        sums[run][0] += part.x, sums[run][1] += part.y, sums[run][2] += part.z, sums[run][3] += part.w;
      }
    }
  }

  template <bool kGated, typename T>
  __device__ void writeDirectly(Tile tile, const Epilogue& epilogue, int firstRun, const Piece& sums) const {
    const int firstToken = tile.firstToken + 8 * firstRun + threadIdx.x % 4 * 2;
    const int tokens = weightRowOf(tile) < op_.weight.rows
                           ? min(parameters_.rows, tile.firstToken + parameters_.tileTokens) - firstToken
                           : 0;
    const float gain = op_.gain * parameters_.outputFactor;
    T* output = op_.output.row<T>(firstToken) + epilogue.column(op_);
#pragma unroll
    for (int i = 0; i < 2 * kPieceRuns; i++) {
      if (i / 2 * 8 + i % 2 < tokens) {
        output[0] = T(gain * sums[i / 2][i % 2]);
        if (!kGated) output[kRowGroup] = T(gain * sums[i / 2][i % 2 + 2]);
      }
      output += (i % 2 ? 7 : 1) * op_.output.stride;
    }
  }

  template <bool kGated>
  __device__ void write(Tile tile, const Epilogue& epilogue, int firstRun, Piece& sums) const {
    if (scaledByToken()) {
#pragma unroll
      for (int run = 0; run < kPieceRuns; run++) {
        const float2 scales = tokenScales()[4 * (firstRun + run) + threadIdx.x % 4];
        sums[run][0] *= scales.x, sums[run][1] *= scales.y, sums[run][2] *= scales.x, sums[run][3] *= scales.y;
      }
    }
    epilogue.apply(op_, kGated, sums, op_.quantize.granularity == InputQuantization::fixed ? op_.quantize.scale : 1);
    const OutputTile<kPieceRuns, kGated> output(outputTile() + 8 * firstRun * outputRowBytes_);
    if (op_.output.dtype == DType::f32) {
      writeDirectly<kGated, float>(tile, epilogue, firstRun, sums);
    } else if (kGated && outputRowBytes_ == 0) {
      writeDirectly<kGated, f8>(tile, epilogue, firstRun, sums);
    } else if (op_.output.dtype == DType::f8) {
      output.writeNarrow(sums, op_.gain * parameters_.outputFactor);
    } else if (op_.residual) {
      output.template writeWide<true>(sums, op_.gain);
    } else {
      output.template writeWide<false>(sums, op_.gain);
    }
  }

  // One copy of the code serves every piece: a block with one tile waits for each instruction to come from memory.
  __device__ void finish(Tile tile, const Epilogue& epilogue, const Sums& sums) const {
#pragma unroll 1
    for (int firstRun = 0; firstRun < kRuns; firstRun += kPieceRuns) {
      Piece piece;
#pragma unroll
      for (int run = 0; run < kRuns; run += kPieceRuns) {
        if (run != firstRun && kRuns > kPieceRuns) continue;
        memcpy(piece, sums[run], sizeof(piece));
        pin(piece);  // keeps this a branch, not a selection for every value
      }
      op_.gated ? write<true>(tile, epilogue, firstRun, piece) : write<false>(tile, epilogue, firstRun, piece);
    }
    exposeToAsyncUnits();
    syncThreads(group() + 1, kWarpgroup);
    if (leadsGroup() && outputRowBytes_ > 0) {
      storeBox(&parameters_.outputMap, outputByte(tile), tile.firstToken, sharedAddress(outputTile()));
    }
  }

  __device__ void consume() const {
    RingCursor cursor;
    int outputParity = 0;
    forEachTile([&](Tile tile) {
      const Epilogue epilogue(op_, weightRowOf(tile));
      awaitEarlierKernels();
      Sums sums;
      if constexpr (kBlockScaled && kGroups == 2) {
        const Turns turns(group());
        accumulateBlocks(tile, sums, cursor, [&](auto start) { turns.take(), start(), turns.pass(); });
      } else if constexpr (kBlockScaled) {
        accumulateBlocks(tile, sums, cursor, [](auto start) { start(); });
      } else {
        accumulate(tile, sums, cursor);
      }
      if (parameters_.splits > 1) gatherSplits(sums);
      if (!finishesGroup()) return;
      barriers_.outputReady[group()].wait(outputParity);
      outputParity ^= 1;
      finish(tile, epilogue, sums);
    });

    if (leadsGroup()) awaitStoresRead();
  }

  __device__ int group() const { return kGroups > 1 ? group_ : 0; }
  __device__ static bool leadsGroup() { return threadIdx.x % kWarpgroup == 0; }
  __device__ bool finishesGroup() const { return split_ == (parameters_.splits > 1 ? group() : 0); }
  __device__ int sharer() const { return blockIdx.x & (parameters_.sharers - 1); }
  __device__ bool scaledByToken() const { return parameters_.inputScales != nullptr; }
  __device__ float2* tokenScales() const { return reinterpret_cast<float2*>(scales_ + group() * kTokens); }
  __device__ static int weightRowOf(Tile tile) {
    return tile.firstRow + threadIdx.x / kWarp * kTileRows + threadIdx.x % kWarp / 4;
  }
  __device__ uint8_t* outputTile() const { return outputs_ + group() * shape().outputBytes(op_); }
  __device__ int outputByte(Tile tile) const { return (tile.firstRow / kWarpgroupRows + group()) * outputRowBytes_; }

  const WarpgroupParameters& parameters_;
  const LinearOp& op_;
  uint8_t* const ring_;
  uint8_t* const outputs_;
  float* const scales_;
  WarpgroupBarriers& barriers_;
  const int clusterSize_, split_, weightSpans_, tokenTiles_;
  const int outputRowBytes_ = outputTileRowBytes(op_);
  int firstDepth_, endDepth_;
  int outputDepth_;  // when to call prepareOutput: halfway along K, the last tile's store has left the output tile
  const int group_ = uniform(threadIdx.x / kWarpgroup);
  // The first stage's operands.
  const Operand weights_{sharedAddress(ring_) + group() * kWarpgroupRows * kTileRowBytes};
  const Operand inputs_{sharedAddress(ring_) + shape().weightBytes()};
  // Lane l of a warp releases stages to sharer l.
  const uint32_t firstEmpty_ =
      inClusterBlock(barriers_.empty[0].address(), split_ + (threadIdx.x & (parameters_.sharers - 1)));
  const bool releases_ = threadIdx.x % kWarp < parameters_.sharers;
};

template <typename Element, int kGroups, int kTokens, bool kBlockScaled>
__global__ void __launch_bounds__(TileShape{kGroups, kTokens}.threads(),
                                  TileShape{kGroups, kTokens}.blocksPerMultiprocessor())
    warpgroupGemm(const __grid_constant__ WarpgroupParameters parameters) {
#if __CUDA_ARCH__ == 900

  if (blockIdx.x >= parameters.workingBlocks) return letNextKernelStart(), awaitEarlierKernels();
  WarpgroupGemm<Element, kGroups, kTokens, kBlockScaled>(parameters, dynamicSharedMemory()).run();
#endif
}

}  // namespace octavo::cuda
