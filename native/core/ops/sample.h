// Mirrors src/program/ops/sample.ts.
#pragma once

#include "core/tensor.h"

namespace octavo {

struct SampleOp {
  static constexpr const char* kName = "sample";
  Tensor logits;
  int vocabulary;
  Tensor history;
};

}  // namespace octavo
