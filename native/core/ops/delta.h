// Mirrors src/program/ops/delta.ts.
#pragma once

#include "core/step.h"

namespace octavo {

constexpr int kDeltaTaps = 4;
constexpr float kDeltaLengthEpsilon = 1e-6f;

// The inputs that pass through the convolution. A head's recent inputs are [kDeltaRecentRows, part, channel].
enum DeltaPart { kDeltaQuery, kDeltaKey, kDeltaValue, kDeltaParts };
constexpr int kDeltaRecentRows = kDeltaTaps - 1;

constexpr int kDeltaDeferredRows = 3;
constexpr int kDeltaDeferredHeader = 8;
constexpr int deltaDeferredColumns(int headSize) { return kDeltaDeferredRows * 3 * headSize + kDeltaDeferredHeader; }

struct DeltaOp {
  static constexpr const char* kName = "delta";
  int keyHeads;
  int heads;
  int headSize;
  Tensor queries;
  Tensor keys;
  Tensor values;
  Tensor gate;
  Tensor beta;
  Tensor decay;
  Tensor convolution;
  Tensor decayLog;
  Tensor decayBias;
  Norm norm;
  enum GateActivation { silu, sigmoid } gateActivation;
  Tensor states;
  Tensor recentInputs;
  Tensor deferred;
  Tensor output;

  OCTAVO_SHARED bool decaysByChannel() const { return decay.columns > heads; }
  OCTAVO_SHARED const Tensor& inputOf(int part) const {
    return part == kDeltaQuery ? queries : part == kDeltaKey ? keys : values;
  }
  // Where a head starts in the part's input, and in the convolution's weights.
  OCTAVO_SHARED int columnOf(int part, int head) const {
    return (part == kDeltaValue ? head : head * keyHeads / heads) * headSize;
  }
  OCTAVO_SHARED int channelOf(int part, int head) const { return part * keys.columns + columnOf(part, head); }
};

// The slot that takes the state after a sequence's `row`-th row of the step, or -1.
OCTAVO_SHARED inline int savedSlotAfter(const Step& step, const Sequence& sequence, int row) {
  const int index = row - (sequence.rowCount - sequence.savedStateCount);
  return index < 0 ? -1 : step.at(sequence.savedStates)[index];
}

template <typename Body>
auto withDeltaHeadSize(const DeltaOp& op, Body body) {
  if (op.headSize == 16) return body.template operator()<16>();
  if (op.headSize == 32) return body.template operator()<32>();
  if (op.headSize == 64) return body.template operator()<64>();
  return body.template operator()<128>();
}

}  // namespace octavo
