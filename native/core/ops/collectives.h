// Mirrors src/program/ops/collectives.ts.
#pragma once

#include "core/tensor.h"

namespace octavo {

struct AllReduceOp {
  static constexpr const char* kName = "allReduce";
  Tensor tensor;
};

struct AllGatherOp {
  static constexpr const char* kName = "allGather";
  Tensor input;
  Tensor output;
};

}  // namespace octavo
