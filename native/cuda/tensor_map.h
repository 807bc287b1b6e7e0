// Describes a two-dimensional array to Hopper's copy engine.
#pragma once

#include <cuda.h>

#include "cuda/check.h"

namespace octavo::cuda {

struct Extent2D {
  size_t x, y;
};

// Reads outside `size` give zeros. The driver is asked for the call, so the addon also loads where there is none.
inline CUtensorMap makeTensorMap(void* data, CUtensorMapDataType type, Extent2D size, size_t rowBytes, Extent2D box,
                                 CUtensorMapSwizzle swizzle) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "finding the tensor map encoder");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t sizes[] = {size.x, size.y}, strides[] = {rowBytes};
  const cuuint32_t boxSizes[] = {static_cast<cuuint32_t>(box.x), static_cast<cuuint32_t>(box.y)}, steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status = encode(&map, type, 2, data, sizes, strides, boxSizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                 swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("CUDA refused a tensor map: error " + std::to_string(status));
  return map;
}

}  // namespace octavo::cuda
