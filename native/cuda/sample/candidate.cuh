#pragma once

#include "cuda/sample/team.cuh"

namespace octavo::cuda {

// Of two with the same value, the lower token is better. The value is never NaN.
struct Candidate {
  float value = -INFINITY;
  int token = INT32_MAX;

  __device__ bool beats(const Candidate& other) const {
    return value > other.value || (value == other.value && token < other.token);
  }
  __device__ void consider(const Candidate& other) {
    if (other.beats(*this)) *this = other;
  }

  __device__ Candidate ofWarp() const {
    // Floats are in the order of these integers, and the map is its own inverse.
    const auto ordered = [](int bits) { return bits ^ (bits >> 31 & INT32_MAX); };
    const float best = __int_as_float(ordered(__reduce_max_sync(kAllLanes, ordered(__float_as_int(value)))));
    return {best, __reduce_min_sync(kAllLanes, value == best ? token : INT32_MAX)};
  }
};

}  // namespace octavo::cuda
