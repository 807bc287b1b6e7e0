// What wgmma needs in registers of compressed weights. A warp loads its tile, one of the warpgroup's four, and
// multiplies half of it at a time.
#pragma once

#include "cuda/linear/kernels.h"
#include "cuda/matrix_layout.cuh"
#include "cuda/wgmma.cuh"

namespace octavo::cuda {

// For each scale, the f8 codes nearest to the eight FP4 magnitudes times scale / kFp4Divisor.
struct Fp4Table {
  uint2 rows[128];

  // The block must synchronise before it reads.
  __device__ void fill() {
    if (threadIdx.x >= 128) return;
    f8 code;
    code.__x = threadIdx.x;
    const float scale = static_cast<float>(code) / kFp4Divisor;
    const auto pair = [&](float low, float high) -> uint32_t { return narrowPair(low * scale, high * scale); };
    rows[threadIdx.x] = {pair(0, 0.5f) | pair(1, 1.5f) << 16, pair(2, 3) | pair(4, 6) << 16};
  }
};

template <typename Weight>
struct Decoder;

template <>
struct Decoder<SparseF8> {
  struct Half {
    PlainOperand codes;
    uint32_t places;

    template <int kRuns>
    __device__ void multiply(float (&sums)[kRuns][4], Operand inputs, bool accumulate) const {
      multiplySparseAsync(sums, codes, places, inputs, accumulate);
    }
    __device__ void pin() { asm volatile("" : "+r"(places)::"memory"); }
  };

  __device__ Decoder(const SparseF8* tiles, const Fp4Table&) : address_(sharedAddress(tiles)) {
    const SparseF8& tile = tiles[threadIdx.x % kWarpgroup / kWarp];
    for (int half = 0; half < 2; half++) places_[half] = tile.halves[half].places[threadIdx.x % kWarp];
  }

  __device__ Half decode(int half) const {
    constexpr uint32_t kHalfBytes = sizeof(SparseF8::Half), kCodeBytes = sizeof(SparseF8::Half::codes);
    return {{address_ + half * kCodeBytes / 2, kHalfBytes}, places_[half] ^ SparseF8::kFirstTwoPlaces};
  }

 private:
  const uint32_t address_;
  uint32_t places_[2];
};

// A lane keeps the columns that it stores, which share few scales. The inputs come in that order: see placeForFp4.
template <>
struct Decoder<Fp4> {
  struct Half {
    uint32_t codes[2][4];

    template <int kRuns>
    __device__ void multiply(float (&sums)[kRuns][4], Operand inputs, bool accumulate) const {
      multiplyAsync(sums, codes[0], inputs, accumulate);
      multiplyAsync(sums, codes[1], inputs + kProductDepthBytes, true);
    }
    __device__ void pin() { pinWords(codes[0]), pinWords(codes[1]); }
  };

  __device__ Decoder(const Fp4* tiles, const Fp4Table& table) {
    const Fp4& tile = tiles[threadIdx.x % kWarpgroup / kWarp];
    const int lane = threadIdx.x % kWarp;
    const uint32_t scales = tile.scales[lane];
    codes_[0] = tile.codes[0][lane], codes_[1] = tile.codes[1][lane];
#pragma unroll
    for (int i = 0; i < 4; i++) magnitudes_[i / 2][i % 2] = table.rows[__byte_perm(scales, 0, 0x4440 + i)];
  }

  __device__ Half decode(int half) const {
    Half decoded;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int step = i / 2, row = i % 2;
      const uint32_t word = codes_[row][2 * half + step], indices = word & 0x77777777;
      const uint2 table = magnitudes_[row][half];
      const auto signs = [&](uint32_t bytes) { return permuteBytes(word << 4, word, bytes) & 0x80808080; };
      decoded.codes[step][row] = permuteBytes(table.x, table.y, indices) | signs(0x5140);
      decoded.codes[step][row + 2] = permuteBytes(table.x, table.y, indices >> 16) | signs(0x7362);
    }
    return decoded;
  }

 private:
  // __byte_perm would mask the selector again.
  __device__ static uint32_t permuteBytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
    return bytes;
  }

  Run<uint32_t, 4> codes_[2];  // [row half]
  uint2 magnitudes_[2][2];     // [row half][column half]
};

// Sums may be kept in units of a scale. A block of zeros may have a scale of zero, which cannot be one.
__device__ inline float unitOf(float scale) { return fabsf(scale) < 1e-20f ? 1e-20f : scale; }

// One group of the warp's tile. A stage has all the tiles' first halves, and then their second halves.
class GroupDecoder {
 public:
  __device__ GroupDecoder(const uint8_t* stage, int weightBytes, unsigned index)
      : group_(reinterpret_cast<const GroupedF8::Group*>(
            stage + index / 2 * (weightBytes / 2))[threadIdx.x / kWarp * 2 + index % 2]) {}

  // Of the thread's two rows.
  __device__ float2 units() const {
    const Run<float, 2> scales = group_.scales[threadIdx.x % kWarp / 4];
    return {unitOf(scales[0]), unitOf(scales[1])};
  }

  __device__ void load(uint32_t (&codes)[4]) const {
    const int row = threadIdx.x % kWarp / 4, column = threadIdx.x % 4 * 4;
#pragma unroll
    for (int i = 0; i < 4; i++) codes[i] = group_.wordsAt<1>(row + i % 2 * 8, column + i / 2 * kChunkBytes)[0];
  }

 private:
  const GroupedF8::Group& group_;
};

}  // namespace octavo::cuda
