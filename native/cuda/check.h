#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace octavo::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or a later launch would report it again
  throw std::runtime_error(std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(status));
}

// For what the op contract allows and this back end cannot do.
inline void require(bool condition, const std::string& limit) {
  if (!condition) throw std::invalid_argument("on CUDA, " + limit);
}

}  // namespace octavo::cuda
