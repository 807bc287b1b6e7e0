// Work on one row at a time. A row of floats here has room for a whole number of vectors.
#pragma once

#include "cpu/kernels/convert.h"

namespace octavo::cpu::OCTAVO_ISA {

constexpr int paddedToLanes(int count) { return roundUp(count, kLanes); }

inline char* addressOf(const Tensor& tensor, int row, int column = 0) {
  return static_cast<char*>(tensor.data) + (static_cast<size_t>(row) * tensor.stride + column) * bytesOf(tensor.dtype);
}

// From any type but f8. The lanes past `count` become zero.
void widenRow(DType dtype, const void* source, float* target, int count);
void narrowRow(DType dtype, const float* source, void* target, int count);
// max(absmax / 448, 1e-12), ignoring NaN. The lanes past `count` must be zero.
float fp8ScaleOf(const float* values, int count);
void divideRow(float* values, int count, float divisor);
// Does nothing without a norm. The lanes past `count` must be zero, and stay so.
void normalizeRow(float* values, int count, const Norm& norm);

}  // namespace octavo::cpu::OCTAVO_ISA
