// What ops are made of: src/program/ops/operands.ts, with buffers resolved to addresses.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.h"

namespace octavo {

// Only matrices have the types after u8, which have no size in bytes.
enum class DType { f32, f16, bf16, f8, i32, u8, sparseF8, fp4, groupedF8 };

OCTAVO_SHARED constexpr bool isCompressed(DType type) { return type > DType::u8; }
OCTAVO_SHARED constexpr bool isQuantized(DType type) { return type == DType::f8 || isCompressed(type); }

OCTAVO_SHARED constexpr int bytesOf(DType type) {
  return type == DType::f8 || type == DType::u8 ? 1 : type == DType::f16 || type == DType::bf16 ? 2 : 4;
}

constexpr int kMatrixRowMultiple = 16;
constexpr int kRowGroup = 8;
constexpr int kScaleColumns = 128;
constexpr int kFp4GroupColumns = 16;
constexpr int kF8GroupColumns = 32;
constexpr float kFp8Max = 448.0f;
constexpr float kSmallestWeightScale = 1e-12f;
constexpr float kSmallestInputMagnitude = 1e-10f;

// An absent tensor or matrix has no data.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::f32;
  int rows = 0;
  int columns = 0;
  int stride = 0;

  OCTAVO_SHARED explicit operator bool() const { return data != nullptr; }
  template <typename T>
  OCTAVO_SHARED T* row(int index) const {
    return static_cast<T*>(data) + static_cast<size_t>(index) * stride;
  }
};

struct Matrix {
  void* data = nullptr;
  DType dtype = DType::f32;
  int rows = 0;
  int columns = 0;

  OCTAVO_SHARED explicit operator bool() const { return data != nullptr; }
};

struct Norm {
  enum Kind { none, rms, layer } kind = none;
  Tensor weight;
  Tensor bias;
  float epsilon = 0;
};

enum class Activation { none, silu, gelu, geluTanh, relu };
enum class Extent { tokens, outputs };

}  // namespace octavo
