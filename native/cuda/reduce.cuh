// Reductions that leave the same result in every thread. `combine` must be commutative.
#pragma once

#include <cstring>

#include "cuda/numeric.cuh"
#include "cuda/ptx.cuh"

namespace octavo::cuda {

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
  __device__ float2 operator()(float2 a, float2 b) const { return {a.x + b.x, a.y + b.y}; }
};

struct Largest {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Over each aligned run of kLanes lanes. The whole warp must call.
template <int kLanes = kWarp, typename T, typename Combine>
__device__ T reduceLanes(T value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    uint32_t words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
    for (uint32_t& word : words) word = __shfl_xor_sync(kAllLanes, word, distance);
    T other;
    memcpy(&other, words, sizeof(T));
    value = combine(value, other);
  }
  return value;
}

// T{} must leave a value unchanged when combined with it.
template <typename T, typename Combine>
__device__ T reduceBlock(T value, Combine combine) {
  __shared__ Run<uint32_t, sizeof(T) / 4> storage[kWarp];
  T* warps = reinterpret_cast<T*>(storage);
  const int lane = threadIdx.x % kWarp;
  value = reduceLanes(value, combine);
  __syncthreads();  // the last reduction has been read
  if (lane == 0) warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  return reduceLanes(lane < blockDim.x / kWarp ? warps[lane] : T{}, combine);
}

}  // namespace octavo::cuda
