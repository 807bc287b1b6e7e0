// How one consumer warpgroup's sums leave the block.
#pragma once

#include "core/ops/linear.h"
#include "cuda/linear/epilogue.cuh"
#include "cuda/linear/warpgroup/shape.cuh"

namespace octavo::cuda {

// In output tiles.
__device__ inline int outputColumnOf(Tile tile, int group) { return tile.firstRow / kWarpgroupRows + group; }

// Arrives at the barrier, which is also to wait for `otherBytes`.
__device__ inline void fetchResidual(const WarpgroupParameters& parameters, Tile tile, int group, uint32_t target,
                                     Barrier& landed, int otherBytes = 0) {
  const LinearOp& op = parameters.op;
  const int rowBytes = outputTileRowBytes(op);
  landed.arriveExpecting((op.residual ? parameters.tileTokens * rowBytes : 0) + otherBytes);
  if (!op.residual) return;
  copyBox(target, &parameters.residualMap, outputColumnOf(tile, group) * rowBytes, tile.firstToken, landed,
          cachePolicy(false));
}

template <int kTokens>
class TileWriter {
  static constexpr int kRuns = kTokens / 8;
  static constexpr bool kWide = TileShape{.tokens = kTokens}.wide();
  static constexpr int kPieceRuns = std::min(kRuns, 8);  // as many as the spare registers hold
  using Sums = float[kRuns][4];
  using Piece = float[kPieceRuns][4];

 public:
  __device__ TileWriter(const WarpgroupParameters& parameters, int group, uint8_t* outputTile, float* tokenScales,
                        Barrier& ready)
      : parameters_(parameters),
        op_(parameters.op),
        group_(group),
        outputTile_(outputTile),
        tokenScales_(reinterpret_cast<float2*>(tokenScales)),
        ready_(ready) {}

  __device__ ~TileWriter() {
    if (leadsGroup()) awaitStoresRead();
  }

  // Fetches what the epilogue needs.
  __device__ void prepare(Tile tile) const {
    if (!leadsGroup()) return;
    awaitStoresRead();
    const int scaleBytes = scaledByToken() ? kTokens * sizeof(float) : 0;
    if (kWide && parameters_.outputsInRing) {
      ready_.arriveExpecting(scaleBytes);
      if (op_.residual) prefetchResidual(tile);
    } else {
      fetchResidual(parameters_, tile, group_, sharedAddress(outputTile_), ready_, scaleBytes);
    }
    if (scaledByToken()) {
      copyBulk(sharedAddress(tokenScales_), parameters_.inputScales + tile.firstToken, kTokens * sizeof(float), ready_,
               cachePolicy(false));
    }
    if (outputRowBytes_ > 0) prefetchTensorMap(&parameters_.outputMap);
  }

  __device__ void useTile(uint8_t* outputTile) { outputTile_ = outputTile; }

  __device__ void finish(Tile tile, const Epilogue& epilogue, Sums& sums) {
    ready_.wait(parity_);
    parity_ ^= 1;
    if (!writeWhole(epilogue, sums)) writeInPieces(tile, epilogue, sums);
    exposeToAsyncUnits();
    syncThreads(group_ + 1, kWarpgroup);
    if (leadsGroup() && outputRowBytes_ > 0) {
      storeBox(&parameters_.outputMap, outputColumnOf(tile, group_) * outputRowBytes_, tile.firstToken,
               sharedAddress(outputTile_));
    }
  }

 private:
  // Into L2. Its place in the ring comes free too late to wait for memory.
  __device__ void prefetchResidual(Tile tile) const {
    HOPPER_ASM("cp.async.bulk.prefetch.tensor.2d.L2.global.tile [%0, {%1, %2}];" ::"l"(&parameters_.residualMap),
               "r"(outputColumnOf(tile, group_) * outputRowBytes_), "r"(tile.firstToken));
  }

  // Tensor cores idle meanwhile, so the linears of most models have straight code. False for any other.
  __device__ bool writeWhole(const Epilogue& epilogue, Sums& sums) const {
    if (kRuns == kPieceRuns || outputRowBytes_ == 0 || op_.gain != 1) return false;
    const bool narrow = op_.output.dtype == DType::f8;
    const bool plain = !op_.gated && op_.activation == Activation::none && !narrow;
    if (!plain && !(op_.gated && op_.activation == Activation::silu && !op_.residual)) return false;
    scaleByToken(0, sums);
    if (plain && op_.residual) {
      eachPiece<false>(epilogue, sums, [](auto output, Piece& piece) { output.template writeWide<true>(piece, 1); });
    } else if (plain) {
      eachPiece<false>(epilogue, sums, [](auto output, Piece& piece) { output.template writeWide<false>(piece, 1); });
    } else if (narrow) {
      eachPiece<true>(epilogue, sums,
                      [&](auto output, Piece& piece) { output.writeNarrow(piece, parameters_.outputFactor); });
    } else {
      eachPiece<true>(epilogue, sums, [](auto output, Piece& piece) { output.template writeWide<false>(piece, 1); });
    }
    return true;
  }

  template <bool kGated, typename Write>
  __device__ void eachPiece(const Epilogue& epilogue, const Sums& sums, Write write) const {
    float factor = parameters_.sumFactor;
    asm volatile("" : "+f"(factor));  // or the callers' common work moves ahead of their branches, and spills
#pragma unroll
    for (int run = 0; run < kRuns; run += kPieceRuns) {
      Piece piece;
      memcpy(piece, sums[run], sizeof(piece));
      pin(piece);
      epilogue.apply(kGated ? Activation::silu : Activation::none, kGated, piece, factor);
      write(OutputTile<kPieceRuns, kGated>(outputTile_ + 8 * run * outputRowBytes_), piece);
    }
  }

  // One copy of the code for all options serves every piece.
  __device__ void writeInPieces(Tile tile, const Epilogue& epilogue, const Sums& sums) const {
    Piece piece;
    memcpy(piece, sums[0], sizeof(piece));
#pragma unroll 1
    for (int firstRun = 0; firstRun < kRuns; firstRun += kPieceRuns) {
#pragma unroll
      for (int run = kPieceRuns; run < kRuns; run += kPieceRuns) {
        if (run != firstRun) continue;
        memcpy(piece, sums[run], sizeof(piece));
        pin(piece);  // keeps this a branch, not a selection for every value
      }
      scaleByToken(firstRun, piece);
      op_.gated ? write<true>(tile, epilogue, firstRun, piece) : write<false>(tile, epilogue, firstRun, piece);
    }
  }

  template <int kCount>
  __device__ void scaleByToken(int firstRun, float (&sums)[kCount][4]) const {
    if (!scaledByToken()) return;
#pragma unroll
    for (int run = 0; run < kCount; run++) {
      const float2 scales = tokenScales_[4 * (firstRun + run) + threadIdx.x % 4];
      sums[run][0] *= scales.x, sums[run][1] *= scales.y, sums[run][2] *= scales.x, sums[run][3] *= scales.y;
    }
  }

  template <bool kGated, typename T>
  __device__ void writeDirectly(Tile tile, const Epilogue& epilogue, int firstRun, const Piece& sums) const {
    const int firstToken = tile.firstToken + 8 * firstRun + threadIdx.x % 4 * 2;
    const int tokens = tile.weightRow() < op_.weight.rows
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
    epilogue.apply(op_, kGated, sums, parameters_.sumFactor);
    const OutputTile<kPieceRuns, kGated> output(outputTile_ + 8 * firstRun * outputRowBytes_);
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

  __device__ bool scaledByToken() const { return op_.quantize.granularity == InputQuantization::token; }

  const WarpgroupParameters& parameters_;
  const LinearOp& op_;
  const int group_;
  uint8_t* outputTile_;
  float2* const tokenScales_;
  Barrier& ready_;
  const int outputRowBytes_ = outputTileRowBytes(op_);
  int parity_ = 0;
};

}  // namespace octavo::cuda
