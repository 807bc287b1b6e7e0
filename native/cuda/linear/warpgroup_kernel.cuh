// A linear of many rows on Hopper's wgmma.
//
// Weights are the 64-row operand and tokens the other, so few tokens waste nothing. One thread feeds a ring by
// bulk copies, and each consumer warpgroup owns 64 weight rows. Blocks are persistent, unless a cluster splits K.
#pragma once

#include <cuda.h>

#include "cuda/linear/epilogue.cuh"
#include "cuda/linear/kernels.h"
#include "cuda/linear/weight_tile.cuh"
#include "cuda/wgmma.cuh"

namespace octavo::cuda {

constexpr int kMaxWarpgroupStages = 12;

struct WarpgroupParameters {
  CUtensorMap weightMap, inputMap;
  LinearOp op;
  InputScales inputScales;
  int rows;
  int stages;
  int splits;   // blocks of a cluster that share one tile's K
  int sharers;  // blocks of a cluster that take neighbouring weights, and each copy a part of the tokens for all
  float outputFactor;
};

// Sums change hands through shared memory, 32 tokens at a time, so that a thread ends with 16 weight rows of
// one token and stores whole sectors.
struct Exchange {
  static constexpr int kTokens = 32;

  // The padding spreads the writers over the banks, and the swizzle spreads the readers.
  float sums[kTokens][kWarpgroupRows + 4];

  __device__ static int place(int row) { return row ^ row / 32 * 8; }
};

struct WarpgroupBarriers {
  Barrier full[kMaxWarpgroupStages], empty[kMaxWarpgroupStages];
};

struct TileShape {
  int groups, tokens;
  bool blockScaled;

  OCTAVO_SHARED constexpr int rows() const { return groups * kWarpgroupRows; }
  OCTAVO_SHARED constexpr int weightBytes() const { return rows() * kTileRowBytes; }
  OCTAVO_SHARED constexpr int operandBytes() const { return (rows() + tokens) * kTileRowBytes; }
  OCTAVO_SHARED constexpr int scaleBytes() const { return blockScaled ? tokens * sizeof(float) : 0; }
  OCTAVO_SHARED constexpr int stageBytes() const { return operandBytes() + scaleBytes(); }
  OCTAVO_SHARED constexpr int exchanges() const { return ceilDivide(tokens, Exchange::kTokens); }
  OCTAVO_SHARED constexpr int exchangeBuffers() const { return tokens > 64 ? 2 : 1; }
  OCTAVO_SHARED constexpr int fixedBytes() const {
    return groups * exchangeBuffers() * sizeof(Exchange) + sizeof(WarpgroupBarriers);
  }
  // Registers move between whole warpgroups, so two consumers need a whole one to take them from.
  OCTAVO_SHARED constexpr int threads() const { return groups * kWarpgroup + (groups > 1 ? kWarpgroup : kWarp); }
};

template <typename Element, int kGroups, int kTokens, bool kBlockScaled>
class WarpgroupGemm {
 public:
  OCTAVO_SHARED static constexpr TileShape shape() { return {kGroups, kTokens, kBlockScaled}; }

  __device__ WarpgroupGemm(const WarpgroupParameters& parameters, uint8_t* memory)
      : parameters_(parameters),
        op_(parameters.op),
        ring_(memory),
        scales_(reinterpret_cast<float*>(memory + parameters.stages * shape().operandBytes())),
        exchanges_(reinterpret_cast<Exchange*>(memory + parameters.stages * shape().stageBytes())),
        barriers_(*reinterpret_cast<WarpgroupBarriers*>(exchanges_ + kGroups * shape().exchangeBuffers())),
        clusterSize_(parameters.splits * parameters.sharers),
        clusterBlock_(blockIdx.x % clusterSize_),
        weightSpans_(ceilDivide(op_.weight.rows, shape().rows() * parameters.sharers)),
        tokenTiles_(ceilDivide(parameters.rows, kTokens)) {
    const int depthTiles = tilesAlongK(op_.weight.dtype, op_.weight.columns), split = clusterBlock_ % parameters.splits;
    firstDepth_ = depthTiles * split / parameters.splits;
    endDepth_ = depthTiles * (split + 1) / parameters.splits;
  }

  __device__ void run() {
    if (threadIdx.x < parameters_.stages) {
      barriers_.full[threadIdx.x].initialize(1);
      barriers_.empty[threadIdx.x].initialize(kGroups * 4 * parameters_.sharers);
    }
    if (parameters_.sharers > 1) {
      syncCluster();
    } else {
      __syncthreads();
    }
    letNextKernelStart();
    if (threadIdx.x >= kGroups * kWarpgroup) {
      if constexpr (kGroups > 1) shrinkRegisters<40>();
      if (threadIdx.x == kGroups * kWarpgroup) produce();
    } else {
      if constexpr (kGroups > 1) growRegisters<232>();
      consume();
    }
  }

 private:
  using Sums = float[kTokens / 2];
  struct Tile {
    int firstRow, firstToken;
  };

  // Tokens vary fastest, within bands that L2 can keep while the weights go by.
  template <typename Visit>
  __device__ void forEachTile(Visit visit) const {
    constexpr int kBandTiles = 4096 / kTokens;
    for (int index = blockIdx.x / clusterSize_; index < weightSpans_ * tokenTiles_; index += gridDim.x / clusterSize_) {
      const int bandStart = index / (kBandTiles * weightSpans_) * kBandTiles;
      const int bandTiles = min(kBandTiles, tokenTiles_ - bandStart), inBand = index - bandStart * weightSpans_;
      const int weightTile = inBand / bandTiles * parameters_.sharers + clusterBlock_ % parameters_.sharers;
      visit(Tile{weightTile * shape().rows(), (bandStart + inBand % bandTiles) * kTokens});
    }
  }

  __device__ uint32_t stageAddress(int stage) const { return sharedAddress(ring_) + stage * shape().operandBytes(); }

  __device__ void produce() const {
    prefetchTensorMap(&parameters_.inputMap);
    const uint64_t weightPolicy = cachePolicy(tokenTiles_ == 1), inputPolicy = cachePolicy(false);
    const auto copyWeights = [&](Tile tile, int depth, int stage) {
      barriers_.full[stage].arriveExpecting(shape().stageBytes());
      copyBox(stageAddress(stage), &parameters_.weightMap, depth * (kTileBytes / sizeof(uint64_t)),
              tile.firstRow / kTileRows, barriers_.full[stage], weightPolicy);
    };
    const auto copyInputs = [&](Tile tile, int depth, int stage) {
      const uint32_t target = stageAddress(stage) + shape().weightBytes();
      Barrier& full = barriers_.full[stage];
      if (parameters_.sharers > 1) {
        const int half = clusterBlock_ * kTokens / 2;
        copyBoxToPair(target + half * kTileRowBytes, &parameters_.inputMap, depth * kTileRowBytes,
                      tile.firstToken + half, full);
      } else {
        copyBox(target, &parameters_.inputMap, depth * kTileRowBytes, tile.firstToken, full, inputPolicy);
      }
      if constexpr (kBlockScaled) {
        copyBulk(sharedAddress(scales_ + stage * kTokens), parameters_.inputScales.row<float>(depth) + tile.firstToken,
                 shape().scaleBytes(), full, inputPolicy);
      }
    };

    RingCursor cursor;
    bool first = true;
    forEachTile([&](Tile tile) {
      // The ring fills with weights while the previous kernel still runs.
      const int early = first ? min(parameters_.stages, endDepth_ - firstDepth_) : 0;
      for (int stage = 0; stage < early; stage++) copyWeights(tile, firstDepth_ + stage, stage);
      if (first) awaitEarlierKernels();
      first = false;
      for (int depth = firstDepth_; depth < endDepth_; depth++, cursor.advance(parameters_.stages)) {
        if (depth - firstDepth_ >= early) {
          barriers_.empty[cursor.stage].wait(cursor.parity ^ 1);
          copyWeights(tile, depth, cursor.stage);
        }
        copyInputs(tile, depth, cursor.stage);
      }
    });
  }

  __device__ void startProducts(Sums& sums, int stage, bool accumulate) const {
    const uint64_t a = describeOperand(stageAddress(stage) + group() * kWarpgroupRows * kTileRowBytes);
    const uint64_t b = describeOperand(stageAddress(stage) + shape().weightBytes());
    pin(sums);
    beginProducts();
#pragma unroll
    for (int byte = 0; byte < kTileRowBytes; byte += kProductDepthBytes) {
      multiplyAsync<Element>(sums, a + byte / 16, b + byte / 16, accumulate || byte > 0);
    }
    commitProducts();
  }

  __device__ void release(int stage) const {
    const int lane = threadIdx.x % kWarp;
    if (parameters_.sharers > 1) {
      if (lane < 2) barriers_.empty[stage].arriveInClusterBlock(lane);
    } else if (lane == 0) {
      barriers_.empty[stage].arrive();
    }
  }

  __device__ void accumulate(Sums& sums, RingCursor& cursor) const {
    int previous = 0;
    for (int depth = firstDepth_; depth < endDepth_; depth++, cursor.advance(parameters_.stages)) {
      barriers_.full[cursor.stage].wait(cursor.parity);
      startProducts(sums, cursor.stage, depth > firstDepth_);
      awaitProducts<1>();
      if (depth > firstDepth_) release(previous);
      previous = cursor.stage;
    }
    awaitProducts<0>();
    pin(sums);
    release(previous);
  }

  // Each depth tile has its own scales, so its products are scaled and added on the ordinary cores.
  __device__ void accumulateBlocks(Tile tile, Sums& sums, RingCursor& cursor) const {
    const int rowTile =
        min(tile.firstRow / kTileRows + static_cast<int>(threadIdx.x / kWarp), op_.weight.rows / kTileRows - 1);
    float2 nextScales = blockScalesOf(op_, rowTile, firstDepth_);
    for (float& sum : sums) sum = 0;
    for (int depth = firstDepth_; depth < endDepth_; depth++, cursor.advance(parameters_.stages)) {
      const float2 weightScales = nextScales;
      nextScales = blockScalesOf(op_, rowTile, min(depth + 1, endDepth_ - 1));
      barriers_.full[cursor.stage].wait(cursor.parity);
      Sums part;
      startProducts(part, cursor.stage, false);
      float2 tokenScales[kTokens / 8];
#pragma unroll
      for (int i = 0; i < kTokens / 8; i++) {
        tokenScales[i] = reinterpret_cast<const float2*>(scales_ + cursor.stage * kTokens)[4 * i + threadIdx.x % 4];
      }
      awaitProducts<0>();
      pin(part);
      __syncwarp();
      release(cursor.stage);
#pragma unroll
      for (int i = 0; i < kTokens / 2; i++) {
        const float tokenScale = i % 2 ? tokenScales[i / 4].y : tokenScales[i / 4].x;
        sums[i] = fmaf(part[i], tokenScale * (i % 4 < 2 ? weightScales.x : weightScales.y), sums[i]);
      }
    }
  }

  // Registers can only be indexed by constants, hence the search for `index`.
  __device__ void handOver(const Sums& sums, int index, Exchange& exchange) const {
    constexpr int kCount = (kTokens < Exchange::kTokens ? kTokens : Exchange::kTokens) / 2;
    const int lane = threadIdx.x % kWarp, row = threadIdx.x % kWarpgroup / kWarp * kTileRows + lane / 4;
#pragma unroll
    for (int candidate = 0; candidate < shape().exchanges(); candidate++) {
      if (candidate != index) continue;
#pragma unroll
      for (int i = 0; i < kCount; i++) {
        exchange.sums[i / 4 * 8 + lane % 4 * 2 + i % 2][Exchange::place(row + i % 4 / 2 * 8)] =
            sums[candidate * kCount + i];
      }
    }
  }

  __device__ static void addFrom(const Exchange& exchange, Epilogue<8>::Halves& totals) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const auto sums = loadRun<8>(&exchange.sums[myToken()][Exchange::place(myRow() + half * kRowGroup)]);
      for (int i = 0; i < 8; i++) totals[half][i] += sums[i];
    }
  }

  // Finishes every `stride`th exchange from `first` on. Each one's residual is asked for a turn early.
  template <typename Collect>
  __device__ void finish(Tile tile, const Epilogue<8>& epilogue, int first, int stride, Collect collect) const {
    const int endToken = min(tile.firstToken + kTokens, parameters_.rows);
    const auto tokenOf = [&](int index) { return tile.firstToken + index * Exchange::kTokens + myToken(); };
    Epilogue<8>::Residual nextResidual;
    float nextScale = op_.quantize.granularity == InputQuantization::fixed ? op_.quantize.scale : 1;
    const auto ask = [&](int index) {
      const int token = min(tokenOf(index), endToken - 1);
      nextResidual = epilogue.loadResidual(op_, token);
      if (op_.quantize.granularity == InputQuantization::token)
        nextScale = parameters_.inputScales.row<float>(0)[token];
    };
    ask(first);
#pragma unroll 1
    for (int index = first; tile.firstToken + index * Exchange::kTokens < endToken; index += stride) {
      const Epilogue<8>::Residual residual = nextResidual;
      const float rowScale = nextScale;
      if (shape().exchanges() > 1) ask(index + stride);
      Epilogue<8>::Halves totals = {};
      collect(index, totals);
      if (tokenOf(index) < endToken) {
        epilogue.store(op_, tokenOf(index), totals, rowScale, residual, parameters_.outputFactor);
      }
    }
  }

  __device__ void consume() const {
    RingCursor cursor;
    int turn = 0;
    forEachTile([&](Tile tile) {
      const Epilogue<8> epilogue(op_, tile.firstRow + group() * kWarpgroupRows + myRow());
      awaitEarlierKernels();
      if (op_.residual && epilogue.channel < op_.weight.rows) {
        for (int token = tile.firstToken + myToken(); token < min(tile.firstToken + kTokens, parameters_.rows);
             token += Exchange::kTokens) {
          prefetchToL2(op_.residual.row<bf16>(token) + epilogue.column(op_));
        }
      }
      Sums sums;
      if constexpr (kBlockScaled) {
        accumulateBlocks(tile, sums, cursor);
      } else {
        accumulate(sums, cursor);
      }

      // A block that splits K has only this tile, so its ring is free to hold all of it for the cluster.
      const int splits = parameters_.splits;
      Exchange* const wholeTile = reinterpret_cast<Exchange*>(ring_) + group() * shape().exchanges();
      if (splits > 1) {
        syncThreads(kGroups + 1, kGroups * kWarpgroup);
#pragma unroll
        for (int index = 0; index < shape().exchanges(); index++) handOver(sums, index, wholeTile[index]);
        syncCluster();
      }
      finish(tile, epilogue, clusterBlock_ % splits, splits, [&](int index, Epilogue<8>::Halves& totals) {
        if (splits > 1) {
          for (int block = 0; block < splits; block++) addFrom(*inClusterBlock(wholeTile + index, block), totals);
          return;
        }
        constexpr int kBuffers = shape().exchangeBuffers();
        Exchange& exchange = exchanges_[group() * kBuffers + turn++ % kBuffers];
        if (kBuffers == 1) syncThreads(group() + 1, kWarpgroup);
        handOver(sums, index, exchange);
        syncThreads(group() + 1, kWarpgroup);
        addFrom(exchange, totals);
      });
    });
    if (clusterSize_ > 1) syncCluster();  // others may still touch this block's shared memory
  }

  __device__ static int group() { return kGroups > 1 ? threadIdx.x / kWarpgroup : 0; }
  // After an exchange: the thread's token in it, and the first of its rows in the warpgroup.
  __device__ static int myToken() { return threadIdx.x % kWarpgroup / 4; }
  __device__ static int myRow() { return threadIdx.x % 4 * kTileRows; }

  const WarpgroupParameters& parameters_;
  const LinearOp& op_;
  uint8_t* const ring_;
  float* const scales_;
  Exchange* const exchanges_;
  WarpgroupBarriers& barriers_;
  const int clusterSize_, clusterBlock_, weightSpans_, tokenTiles_;
  int firstDepth_, endDepth_;
};

template <typename Element, int kGroups, int kTokens, bool kBlockScaled>
__global__ void __launch_bounds__(TileShape{kGroups, kTokens, kBlockScaled}.threads(),
                                  kGroups > 1 || kTokens > 64 ? 1 : 2)
    warpgroupGemm(const __grid_constant__ WarpgroupParameters parameters) {
#if __CUDA_ARCH__ == 900
  extern __shared__ __align__(1024) uint8_t memory[];
  WarpgroupGemm<Element, kGroups, kTokens, kBlockScaled>(parameters, memory).run();
#endif
}

}  // namespace octavo::cuda
