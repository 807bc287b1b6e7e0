// A warpgroup's outputs in shared memory, a token a row, as the copy engine loads residuals and stores results.
#pragma once

#include "core/ops/linear.h"
#include "cuda/matrix_layout.cuh"
#include "cuda/wgmma.cuh"

namespace octavo::cuda {

// 32, 64 or 128, and swizzled over that span; or 0 for outputs that skip the tile. In f32 a warp's own stores fill
// whole sectors, and the copy engine would overrun a row that ends inside a chunk.
OCTAVO_SHARED inline int outputTileRowBytes(const LinearOp& op) {
  const int bytes = bytesOf(op.output.dtype);
  if (op.output.dtype == DType::f32 || op.output.columns * bytes % kChunkBytes != 0) return 0;
  return (op.gated ? kWarpgroupRows / 2 : kWarpgroupRows) * bytes;
}

template <int kRuns, bool kGated>
class OutputTile {
  static constexpr int kHalves = kGated ? 1 : 2;

 public:
  using Sums = float[kRuns][4];

  __device__ explicit OutputTile(uint8_t* tile) : tile_(tile) {}

  // In place: the tile holds the residual, if there is one. Matrices of 8 tokens by 8 channels go two at a time.
  template <bool kResidual>
  __device__ void writeWide(const Sums& sums, float gain) const {
    constexpr int kRowBytes = kHalves * 64;
    const int lane = threadIdx.x % 16, matrix = lane / 8;
    const uint32_t first =
        sharedAddress(tile_) +
        place<kRowBytes>(lane % 8 + matrix / kHalves * 8, (firstChannel() + matrix % kHalves * 8) * sizeof(bf16));
    const auto addressOf = [&](int pair) { return first + pair * (16 / kHalves) * kRowBytes; };
    constexpr int kPairs = kRuns * kHalves / 2, kBatch = kPairs % 8 == 0 ? 8 : kPairs % 4 == 0 ? 4 : 1;
#pragma unroll
    for (int batch = 0; batch < kPairs; batch += kBatch) {
      uint32_t values[kBatch][2] = {};
      if constexpr (kResidual) {
        for (int i = 0; i < kBatch; i++) loadMatricesTransposed(values[i], addressOf(batch + i));
      }
#pragma unroll
      for (int i = 0; i < 2 * kBatch; i++) {
        const int index = 2 * batch + i;
        const float* pair = &sums[index / kHalves][index % kHalves * 2];
        const float2 residual = unpackPair(values[i / 2][i % 2]);
        values[i / 2][i % 2] = kResidual ? packPair(fmaf(gain, pair[0], residual.x), fmaf(gain, pair[1], residual.y))
                                         : packPair(gain * pair[0], gain * pair[1]);
      }
      for (int i = 0; i < kBatch; i++) storeMatricesTransposed(addressOf(batch + i), values[i]);
    }
  }

  __device__ void writeNarrow(const Sums& sums, float gain) const {
    constexpr int kRowBytes = kHalves * 32;
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int half = 0; half < kHalves; half++) {
      // Neighbouring tokens share a 128-byte line, and so a swizzle.
      uint8_t* first = tile_ + place<kRowBytes>(lane % 4 * 2, firstChannel() + 8 * half + lane / 4);
#pragma unroll
      for (int run = 0; run < kRuns; run++) {
        const uint16_t codes = narrowPair(gain * sums[run][2 * half], gain * sums[run][2 * half + 1]);
        first[8 * run * kRowBytes] = codes & 0xff, first[(8 * run + 1) * kRowBytes] = codes >> 8;
      }
    }
  }

 private:
  __device__ static int firstChannel() { return threadIdx.x % kWarpgroup / kWarp * kHalves * 8; }

  // The pattern repeats every 8 tokens.
  template <int kRowBytes>
  __device__ static int place(int token, int byte) {
    const int offset = token * kRowBytes + byte;
    return offset ^ (offset >> 3 & kRowBytes - kChunkBytes);
  }

  uint8_t* const tile_;
};

}  // namespace octavo::cuda
