// Mirrors src/program/ops/vector-fp8.ts.
#pragma once

#include "core/tensor.h"

namespace octavo {

struct VectorFp8Operands {
  Tensor values;
  Tensor codes;
  Tensor scales;
};

struct QuantizeVectorsOp : VectorFp8Operands {
  static constexpr const char* kName = "quantizeVectors";
};

struct DequantizeVectorsOp : VectorFp8Operands {
  static constexpr const char* kName = "dequantizeVectors";
};

}  // namespace octavo
