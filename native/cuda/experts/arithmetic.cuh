// Small things that all the experts' kernels use.
#pragma once

#include "cuda/reduce.cuh"

namespace octavo::cuda::experts {

__device__ inline int lane() { return threadIdx.x % kWarp; }
__device__ inline float sigmoid(float x) { return fastReciprocal(1 + fastExp2(-kLog2E * x)); }
__device__ inline float siluTimes(float gate, float up) { return gate * sigmoid(gate) * up; }

constexpr int kRun = 8;
using Values = Run<float, kRun>;
using PackedRun = Run<uint32_t, kRun / 2>;

__device__ inline PackedRun loadPacked(const void* source) { return *static_cast<const PackedRun*>(source); }

__device__ inline Values widened(const PackedRun& pairs) {
  Values values;
#pragma unroll
  for (int i = 0; i < kRun; i += 2) {
    const float2 pair = unpackPair(pairs[i / 2]);
    values[i] = pair.x, values[i + 1] = pair.y;
  }
  return values;
}

// Divides numbers below 2^20 in a few instructions, where `/` takes dozens.
struct Divisor {
  int value;
  float reciprocal;

  __device__ explicit Divisor(int divisor) : value(divisor), reciprocal(fastReciprocal(divisor)) {}

  // The quotient and the remainder.
  __device__ int2 divide(int number) const {
    const int quotient = (number + 0.5f) * reciprocal;
    return {quotient, number - quotient * value};
  }
};

// Asks L2 for a vector of weights, which a kernel may do before it waits.
__device__ inline void prefetchVector(const Tensor& vector) {
  constexpr int kLineFloats = 32;
  for (int i = threadIdx.x * kLineFloats; i < vector.columns; i += blockDim.x * kLineFloats) {
    prefetchToL2(vector.row<float>(0) + i);
  }
}

}  // namespace octavo::cuda::experts
