// Mirrors src/program/ops/linear.ts.
#pragma once

#include "core/tensor.h"

namespace octavo {

struct WeightScales {
  enum Granularity { none, row, block } granularity = none;
  Tensor values;
};

struct InputQuantization {
  enum Granularity { none, fixed, token } granularity = none;  // `fixed` is TypeScript's "static"
  float scale = 1;
};

struct PackOp {
  static constexpr const char* kName = "pack";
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
