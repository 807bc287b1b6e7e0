// The 16-bit type in which a cache's elements meet queries and weights on the tensor cores.
#pragma once

#include "cuda/numeric.cuh"
#include "cuda/ptx.cuh"

namespace octavo::cuda {

template <typename Cached>
struct Operands {
  static constexpr float kShrink = 1, kWeightExponent = 0;

  __device__ static uint32_t pack(float low, float high) { return packPair(low, high); }
  __device__ static uint32_t fromBf16(uint32_t pair) { return pair; }
  __device__ static void multiplyAdd(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    cuda::multiplyAdd(sums, a, b0, b1);
  }
};

// Widening is most of the work on an f8 cache, and from Ada on one instruction makes two f16 of it.
template <>
struct Operands<f8> {
#if __CUDA_ARCH__ >= 890
  static constexpr float kShrink = 1;
#else
  static constexpr float kShrink = 256;  // moving a code's bits leaves its exponent short by 8
#endif
  static constexpr float kWeightExponent = 14;  // lifts weights to the top of f16's range

  // Bytes 0 and kSecond of `codes` into `low`, and the other two into `high`.
  template <int kSecond>
  __device__ static void widen(uint32_t codes, uint32_t& low, uint32_t& high) {
    if constexpr (kShrink == 1) {
      asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b; }"
          : "=r"(low), "=r"(high)
          : "r"(kSecond == 1 ? codes : __byte_perm(codes, 0, 0x3120)));
    } else {
      low = moveBits<0, kSecond>(codes), high = moveBits<3 - kSecond, 3>(codes);
    }
  }

  __device__ static uint32_t pack(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  __device__ static uint32_t fromBf16(uint32_t pair) { return pack(unpackPair(pair).x, unpackPair(pair).y); }

  __device__ static void multiplyAdd(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }

 private:
  template <int kLowByte, int kHighByte>
  __device__ static uint32_t moveBits(uint32_t codes) {
    constexpr uint32_t kSignExtend = kLowByte | (kLowByte | 8) << 4 | kHighByte << 8 | (kHighByte | 8) << 12;
    uint32_t extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(codes), "n"(kSignExtend));
    return extended << 7 & 0xbf80bf80;
  }
};

}  // namespace octavo::cuda
