// Mirrors src/program/ops/attention.ts.
#pragma once

#include "core/tensor.h"

namespace octavo {

struct Rope {
  Tensor frequencies;
  float gain = 1;

  OCTAVO_SHARED int pairs() const { return frequencies ? frequencies.columns : 0; }
};

struct AttentionOp {
  static constexpr const char* kName = "attention";
  Tensor qkv;
  bool gated;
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
  OCTAVO_SHARED int firstGateColumn() const { return (heads + 2 * kvHeads) * headSize; }
  OCTAVO_SHARED int firstKeySeenFrom(int position) const {
    return window > 0 && position >= window ? position + 1 - window : 0;
  }
};

}  // namespace octavo
