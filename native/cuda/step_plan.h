// What the host works out about a step: a plan that travels with it, and the sizes of its launches.
#pragma once

#include "core/verdicts.h"

namespace octavo::cuda {

// A sequence with at most this many rows is decoded, and a graph can serve it.
constexpr int kGraphSequenceRows = kMaxDrafts + 1;

struct AttentionWork;

// Followed by the decode work, then the prefill work, of which what is split comes first.
struct alignas(16) StepPlan {
  Result* results;  // host memory
  const uint32_t* lateWords;
  Verdicts* verdicts;  // for each slot
  int decodeCount;
  int mostDecodedRows;  // of one sequence

  OCTAVO_SHARED const AttentionWork* work() const { return reinterpret_cast<const AttentionWork*>(this + 1); }
};

// What launches are sized by: a step's own counts, or those of a full step of single rows when a graph is captured.
struct StepShape {
  int tokens, outputs, decodeCount, prefillCount;
  int decodeSpans, splitPrefillCount;
  bool appends;                // a sequence has more than kGraphSequenceRows, or some share a prefix
  const Step* step = nullptr;  // the host's copy; null while a graph is captured

  int rowsOf(Extent extent) const { return extent == Extent::tokens ? tokens : outputs; }
};

}  // namespace octavo::cuda
