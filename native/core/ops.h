// The ops of src/program/ops.ts, which documents their meaning, with buffers resolved to addresses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

#include "core/portable.h"

namespace octavo {

enum class DType { f32, f16, bf16, f8, i32 };

OCTAVO_SHARED constexpr int bytesOf(DType type) {
  return type == DType::f8 ? 1 : type == DType::f16 || type == DType::bf16 ? 2 : 4;
}

constexpr int kMatrixRowMultiple = 16;
constexpr int kRowGroup = 8;
constexpr int kScaleColumns = 128;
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

struct WeightScales {
  enum Granularity { none, row, block } granularity = none;
  Tensor values;
};

struct InputQuantization {
  enum Granularity { none, fixed, token } granularity = none;  // `fixed` is TypeScript's "static"
  float scale = 1;
};

struct Norm {
  enum Kind { none, rms, layer } kind = none;
  Tensor weight;
  Tensor bias;
  float epsilon = 0;
};

struct Rope {
  Tensor frequencies;
  float gain = 1;
};

enum class Activation { none, silu, gelu, geluTanh, relu };
enum class Extent { tokens, outputs };

struct PackOp {
  Tensor source;
  bool transposed;
  int sourceColumn;
  int columnCount;
  Matrix matrix;
  int row;
  int groupSpacing;
  int column;
  Tensor scales;

  OCTAVO_SHARED int sourceRows() const { return transposed ? source.columns : source.rows; }
  OCTAVO_SHARED int sourceColumns() const { return transposed ? source.rows : source.columns; }
  OCTAVO_SHARED size_t sourceIndex(size_t r, size_t c) const {
    return transposed ? c * source.stride + r : r * source.stride + c;
  }
  OCTAVO_SHARED int matrixRow(int r) const { return row + r / kRowGroup * groupSpacing + r % kRowGroup; }
};

struct EmbedOp {
  Tensor history;
  Matrix table;
  int firstToken;
  float gain;
  Matrix positions;
  Tensor output;
};

struct LinearOp {
  Extent extent;
  Tensor input;
  Norm norm;
  InputQuantization quantize;
  Matrix weight;
  WeightScales scales;
  Tensor bias;
  Activation activation;
  bool gated;
  float gain;
  Tensor residual;
  Tensor output;
  float outputScale = 1;
};

struct AttentionOp {
  Tensor qkv;
  int heads;
  int kvHeads;
  int headSize;
  int groupSize;
  int groupOffset;
  Norm queryNorm;
  Norm keyNorm;
  Rope rope;
  float scale;
  int window;
  Tensor cache;
  int blockSize;
  float keyScale;
  float valueScale;
  Tensor output;
  float outputScale = 1;

  // Query heads [firstHeadOf(k), firstHeadOf(k + 1)) read KV head k.
  OCTAVO_SHARED int firstHeadOf(int kvHead) const {
    const int head = kvHead * groupSize - groupOffset;
    return head < 0 ? 0 : head > heads ? heads : head;
  }
  OCTAVO_SHARED int firstKeySeenFrom(int position) const {
    return window > 0 && position >= window ? position + 1 - window : 0;
  }
};

struct AddBiasOp {
  Tensor tensor;
  Tensor bias;
};

struct SelectOutputsOp {
  Tensor input;
  Tensor output;
};

struct AllReduceOp {
  Tensor tensor;
};

struct AllGatherOp {
  Tensor input;
  Tensor output;
};

struct SampleOp {
  Tensor logits;
  int vocabulary;
  Tensor history;
};

using Op = std::variant<PackOp, EmbedOp, LinearOp, AttentionOp, SelectOutputsOp, AllReduceOp, AllGatherOp, SampleOp,
                        AddBiasOp>;

}  // namespace octavo
