// How a step's attention is shared out among blocks. The host plans it, and it travels with the step.
#pragma once

#include "cuda/step_plan.h"

namespace octavo::cuda {

constexpr int kPrefillSpanTokens = 128;
constexpr int kMostSpareRounds = 8;

// A span of one sequence's rows. Decoding takes it in `parts` ranges of keys.
struct alignas(16) AttentionWork {
  int sequence;
  int row, rowCount;
  int position;  // of `row`. For a sequence that is decoded, only a bound: the device's step has the true one.
  int blocks;    // offset of the block ids in the step
  int part, parts;
  int firstPart;  // where the span's partial results start in scratch memory
};

// Deterministic attention decodes every row, and cuts its keys into segments at fixed positions: 256 keys long up to
// position 8,192, and twice as long each time the position doubles. A span has a part for each, or one for them all.
OCTAVO_SHARED inline int segmentStart(int segment) {
  return segment < 16 ? segment << 8 : (16 + segment % 16) << (7 + segment / 16);
}
OCTAVO_SHARED inline int segmentOf(int key) {
  int doublings = 0;
  while (key >> (8 + doublings) >= 32) doublings++;
  return 16 * doublings + (key >> (8 + doublings));
}

struct DecodeBudget {
  int multiprocessors;
  bool deterministic;
  int blocksPerPart = 1;
  int spanRows = kPrefillSpanTokens;

  // The parts that give each multiprocessor a block.
  int round() const { return multiprocessors / blocksPerPart; }
  // A few spans share one round. More get a part each, and two rounds to share.
  int mostParts(int spans) const { return 2 * spans <= round() ? round() : spans + 2 * round(); }
  // Of spans with more than one. Segments are not fitted to the step, so they may go past `mostParts`.
  int mostSplitParts() const { return (deterministic ? kMostSpareRounds : 2) * round() + 1; }
};

StepShape planStep(const Step& step, DecodeBudget budget, StepPlan& plan);

}  // namespace octavo::cuda
