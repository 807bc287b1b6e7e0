// For code that both the host compiler and nvcc's device pass compile.
#pragma once

#ifdef __CUDACC__
#define OCTAVO_SHARED __host__ __device__
#else
#define OCTAVO_SHARED
#endif

namespace octavo {

template <typename T>
OCTAVO_SHARED constexpr T ceilDivide(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
OCTAVO_SHARED constexpr T roundUp(T value, T multiple) {
  return ceilDivide(value, multiple) * multiple;
}

}  // namespace octavo
