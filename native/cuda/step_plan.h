// How a step's attention is shared out among blocks. The host plans it, and it travels with the step.
#pragma once

#include "core/verdicts.h"

namespace octavo::cuda {

constexpr int kPrefillSpanTokens = 128;
constexpr int kMaxDecodeParts = 64;
constexpr int kMostSpareRounds = 8;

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
  Result* results;       // host memory
  const Step* hostStep;  // host memory, which alone has the late words
  Verdicts* verdicts;    // for each slot
  int decodeCount;

  OCTAVO_SHARED const AttentionWork* work() const { return reinterpret_cast<const AttentionWork*>(this + 1); }
};

// What launches are sized by: a step's own counts, or upper bounds when a graph is captured.
struct StepShape {
  int tokens, outputs, decodeCount, prefillCount;
  int decodedSequences;
  bool narrowDecode;
  const Step* step = nullptr;  // the host's copy; null while a graph is captured

  int rowsOf(Extent extent) const { return extent == Extent::tokens ? tokens : outputs; }
};

struct DecodeBudget {
  int multiprocessors;
  int blocksPerPart;

  // So many blocks fill the card with one warp each, which saves the merge of a block's warps.
  bool narrow(int sequences) const { return sequences * blocksPerPart >= 24 * multiprocessors; }

  // A few sequences share one block a multiprocessor. More get a part each, and some rounds of blocks to share.
  int mostParts(int sequences) const {
    const int round = multiprocessors / blocksPerPart;
    return 2 * sequences <= round ? round : sequences + (narrow(sequences) ? kMostSpareRounds : 2) * round;
  }
  // Of sequences with more than one.
  int mostSplitParts() const { return kMostSpareRounds * (multiprocessors / blocksPerPart) + 1; }
};

StepShape planStep(const Step& step, DecodeBudget budget, StepPlan& plan);

}  // namespace octavo::cuda
