// Small things that all the experts' kernels use.
#pragma once

#include "cuda/reduce.cuh"

namespace octavo::cuda::experts {

__device__ inline int lane() { return threadIdx.x % kWarp; }
__device__ inline float sigmoid(float x) { return fastReciprocal(1 + fastExp2(-kLog2E * x)); }
__device__ inline float siluTimes(float gate, float up) { return gate * sigmoid(gate) * up; }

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
