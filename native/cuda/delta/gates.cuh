// The scalar functions that both forms share.
#pragma once

#include "core/ops/delta.h"
#include "cuda/numeric.cuh"

namespace octavo::cuda {

__device__ inline float sigmoidOf(float x) { return fastReciprocal(1 + fastExp2(-kLog2E * x)); }

// SiLU or the sigmoid of 2 · half with one special instruction. It errs less than the chunked form's bf16.
template <bool kSilu>
__device__ float gateOfTwice(float half) {
  const float height = kSilu ? half : 0.5f;
  float tangent;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tangent) : "f"(half));
  return fmaf(height, tangent, height);
}

// The base-2 logarithm of a row's decay. The floor changes no result, and keeps sums of these precise.
__device__ inline float logDecay(float rate, float biased) {
  constexpr float kFloor = -40;
  const float x = biased * kLog2E, small = fastExp2(-fabsf(x));
  const float series = small * (kLog2E + small * (-kLog2E / 2 + small * (kLog2E / 3)));
  const float softplus = fmaxf(x, 0) + (small < 1.f / 64 ? series : __log2f(1 + small));
  return -rate * softplus < kFloor ? kFloor : -rate * softplus;
}

// What brings a convolved query or key to its length.
template <int kSize>
__device__ float lengthFactor(int part, float squares) {
  return rsqrtf((squares + kDeltaLengthEpsilon) * (part == kDeltaQuery ? kSize : 1));
}

}  // namespace octavo::cuda
