// Mirrors src/program/ops/lookup.ts.
#pragma once

#include "core/tensor.h"

namespace octavo {

struct EmbedOp {
  static constexpr const char* kName = "embed";
  Tensor history;
  Matrix table;
  int firstToken;
  float gain;
  Matrix positions;
  Tensor output;
  bool ahead = false;
};

struct RecordTokensOp {
  static constexpr const char* kName = "recordTokens";
  Tensor history;
};

struct SelectOutputsOp {
  static constexpr const char* kName = "selectOutputs";
  Tensor input;
  Tensor output;
};

}  // namespace octavo
