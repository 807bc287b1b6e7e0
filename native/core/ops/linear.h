// Mirrors src/program/ops/linear.ts.
#pragma once

#include <cmath>

#include "core/tensor.h"

namespace octavo {

struct WeightScales {
  enum Granularity { none, row, block, vector } granularity = none;
  Tensor values;

  // Of vector scales: those of a row and of the rows after it in its tile, for one run of kScaleColumns columns.
  OCTAVO_SHARED const float* vectorsAt(int matrixRow, int run) const {
    return values.row<float>(matrixRow / kMatrixRowMultiple) + run * kMatrixRowMultiple +
           matrixRow % kMatrixRowMultiple;
  }

  // The scales of the rows from `first` on, which is a multiple of kMatrixRowMultiple.
  OCTAVO_SHARED WeightScales fromRow(int first) const {
    WeightScales rest = *this;
    if (granularity == row) rest.values.data = values.row<float>(0) + first;
    if (granularity == block) rest.values.data = values.row<float>(first / kRowGroup);
    if (granularity == vector) rest.values.data = values.row<float>(first / kMatrixRowMultiple);
    return rest;
  }
};

struct InputQuantization {
  enum Granularity { none, fixed, token, vector } granularity = none;  // `fixed` is TypeScript's "static"
  float scale = 1;
  float limit = INFINITY;
};

// What four columns of a 2:4 matrix hold. The places ascend, and are in range even where the source is not valid.
struct SparseQuad {
  uint8_t codes[2];
  uint8_t places[2];
};

struct PackOp {
  static constexpr const char* kName = "pack";
  Tensor source;
  Tensor companion;
  Tensor faults;
  bool transposed;
  int sourceColumn;
  int columnCount;
  Matrix matrix;
  int row;
  int groupSpacing;
  int column;
  Tensor scales;

  OCTAVO_SHARED int sourceRows() const { return transposed ? source.columns : source.rows; }
  OCTAVO_SHARED int sourceColumns() const {
    return transposed ? source.rows : source.columns * (companion && matrix.dtype != DType::groupedF8 ? 2 : 1);
  }
  OCTAVO_SHARED size_t sourceIndex(size_t r, size_t c) const {
    return transposed ? c * source.stride + r : r * source.stride + c;
  }
  OCTAVO_SHARED int matrixRow(int r) const { return row + r / kRowGroup * groupSpacing + r % kRowGroup; }

  // The codes of the 8 columns from c on, the first in the lowest bits.
  OCTAVO_SHARED uint32_t fp4Codes(int r, int c) const {
    const uint8_t* bytes = source.row<uint8_t>(r) + c / 2;
    return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | uint32_t{bytes[3]} << 24;
  }
  OCTAVO_SHARED uint8_t fp4Scale(int r, int c) const {
    const uint8_t code = companion.row<uint8_t>(r)[c / kFp4GroupColumns];
    if (code >= 0x7f && code != 0x80) reportFault();
    return code & 0x7f;
  }

  OCTAVO_SHARED float groupScale(int r, int c) const {
    const float scale = companion.row<float>(r)[c / kF8GroupColumns];
    if (!(fabsf(scale) < INFINITY)) reportFault();
    return scale;
  }

  // The 4 columns from c on. Where a dense source has fewer than two non-zeros, zeros fill up.
  OCTAVO_SHARED SparseQuad sparseQuad(int r, int c) const {
    const uint8_t* codes = source.row<uint8_t>(r) + (companion ? c / 2 : c);
    const auto nonZero = [&](int place) { return (codes[place] & 0x7f) != 0 ? 1 << place : 0; };
    const int mask =
        companion ? companion.row<uint8_t>(r)[c / 8] >> c % 8 & 15 : nonZero(0) | nonZero(1) | nonZero(2) | nonZero(3);
    const uint8_t second = mask & 8 ? 3 : mask & 4 ? 2 : 1;
    const int below = mask & ((1 << second) - 1);
    const uint8_t first = below & 4 ? 2 : below & 2 ? 1 : 0;
    const int count = (mask & 1) + (mask >> 1 & 1) + (mask >> 2 & 1) + (mask >> 3);
    if (companion ? count != 2 : count > 2) reportFault();
    return {{codes[companion ? 0 : first], codes[companion ? 1 : second]}, {first, second}};
  }

  // Any number of threads may call it at once.
  OCTAVO_SHARED void reportFault() const {
#ifdef __CUDA_ARCH__
    *faults.row<int32_t>(0) = 1;
#else
    __atomic_store_n(faults.row<int32_t>(0), 1, __ATOMIC_RELAXED);
#endif
  }
};

struct LinearOp {
  static constexpr const char* kName = "linear";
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

struct AddBiasOp {
  static constexpr const char* kName = "addBias";
  Tensor tensor;
  Tensor bias;
};

}  // namespace octavo
