// How a step's attention is shared out among blocks. The host plans it, and it travels with the step.
#pragma once

#include "core/step.h"

namespace octavo::cuda {

constexpr int kPrefillSpanTokens = 128;
constexpr int kMaxDecodeParts = 64;

// A sequence with one row is decoded, in `parts` ranges of keys. Other sequences are cut into spans of rows.
struct alignas(16) AttentionWork {
  int row;
  int position;  // of `row`
  int blocks;    // offset of the block ids in the step
  int rowCount;
  int part;
  int parts;
  int firstPart;  // where the sequence's partial results start in scratch memory
};

// Followed by the decode work, then the prefill work.
struct alignas(16) StepPlan {
  Result* results;  // host memory
  int decodeCount;

  OCTAVO_SHARED const AttentionWork* work() const { return reinterpret_cast<const AttentionWork*>(this + 1); }
};

// What launches are sized by: a step's own counts, or upper bounds when a graph is captured.
struct StepShape {
  int tokens, outputs, decodeCount, prefillCount;

  int rowsOf(Extent extent) const { return extent == Extent::tokens ? tokens : outputs; }
};

// `targetParts` is how many decode parts fill the card. A plan has at most one more for each sequence.
StepShape planStep(const Step& step, int targetParts, StepPlan& plan);

}  // namespace octavo::cuda
