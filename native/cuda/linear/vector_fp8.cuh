// Vector FP8: E4M3 codes with one scale for every kScaleColumns values. Its arithmetic is exact IEEE, as the CPU's is.
#pragma once

#include "cuda/reduce.cuh"

namespace octavo::cuda {

// Neighbouring lanes hold a vector. Divides it by its scale, and returns that. The whole warp must call.
template <int N>
__device__ float divideByVectorScale(Run<float, N>& values) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < N; i++) largest = fmaxf(largest, fabsf(values[i]));
  const float scale = fmaxf(reduceLanes<kScaleColumns / N>(largest, Largest{}) / kFp8Max, kSmallestWeightScale);
#pragma unroll
  for (int i = 0; i < N; i++) values[i] /= scale;
  return scale;
}

}  // namespace octavo::cuda
