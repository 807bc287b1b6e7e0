// Conversions between the stored types, and loads and stores of short runs of them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "core/tensor.h"

namespace octavo::cuda {

using bf16 = __nv_bfloat16;
using f8 = __nv_fp8_e4m3;

// A run that moves in as few instructions as its size allows.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Run {
  T values[N];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

template <int N, typename T>
__device__ Run<T, N> loadRun(const T* source) {
  return *reinterpret_cast<const Run<T, N>*>(source);
}

__device__ inline uint32_t packPair(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ inline float2 unpackPair(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

__device__ inline uint32_t multiplyPairs(uint32_t a, uint32_t b) {
  const __nv_bfloat162 product = __hmul2(reinterpret_cast<__nv_bfloat162&>(a), reinterpret_cast<__nv_bfloat162&>(b));
  return reinterpret_cast<const uint32_t&>(product);
}

__device__ inline uint16_t narrowPair(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

constexpr float kLog2E = 1.4426950408889634f;

__device__ inline float fastExp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fastReciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Rounds to nearest even; f8 saturates.
template <typename T, int N>
__device__ void storeRun(T* target, const Run<float, N>& values) {
  if constexpr (N == 1) {
    *target = T(values[0]);
  } else if constexpr (sizeof(T) == 4) {
    *reinterpret_cast<Run<float, N>*>(target) = values;
  } else {
    using Pair = std::conditional_t<sizeof(T) == 2, uint32_t, uint16_t>;
    Run<Pair, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; i++) {
      if constexpr (sizeof(T) == 2) {
        pairs[i] = packPair(values[2 * i], values[2 * i + 1]);
      } else {
        pairs[i] = narrowPair(values[2 * i], values[2 * i + 1]);
      }
    }
    *reinterpret_cast<Run<Pair, N / 2>*>(target) = pairs;
  }
}

template <int N>
__device__ void storeRun(const Tensor& tensor, int row, int column, const Run<float, N>& values) {
  if (tensor.dtype == DType::bf16) {
    storeRun(tensor.row<bf16>(row) + column, values);
  } else if (tensor.dtype == DType::f8) {
    storeRun(tensor.row<f8>(row) + column, values);
  } else {
    storeRun(tensor.row<float>(row) + column, values);
  }
}

// Moving an f8 code's bits into a bf16 gives its value / kWidenedShrink exactly, subnormals included, on any card.
// The other operand is multiplied by kPartnerBoost, which keeps products normal and leaves room for values to 2^27.
constexpr float kWidenedShrink = 0x1p120f;
constexpr float kPartnerBoost = 0x1p100f;

template <int kLowByte, int kHighByte>
__device__ uint32_t widenPair(uint32_t codes) {
  constexpr uint32_t kSignExtend = kLowByte | (kLowByte | 8) << 4 | kHighByte << 8 | (kHighByte | 8) << 12;
  uint32_t extended;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(codes), "n"(kSignExtend));
  return extended << 4 & 0x87f087f0;
}

__device__ inline uint32_t unshrink(uint32_t widened) {
  return multiplyPairs(widened, packPair(kWidenedShrink, kWidenedShrink));
}

}  // namespace octavo::cuda
