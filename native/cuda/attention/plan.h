// How a step's attention is shared out among blocks. The host plans it, and it travels with the step.
#pragma once

#include "core/ops/attention.h"
#include "cuda/context.h"

namespace octavo::cuda {

// A block of a prefill kernel takes this many queries, and its parts are whole tiles of this many keys.
constexpr int kPrefillQueries = 128, kPrefillKeys = 128;
// Blocks for each multiprocessor: of prefill work that is split, and of all parts after the first.
constexpr int kMostPrefillRounds = 4, kMostSpareRounds = 32;
constexpr int kMostSharingRows = 1024;
constexpr int kUnmerged = -1;

// A span of the rows of a sequence that is decoded. It is taken in `parts` ranges of keys.
struct alignas(16) AttentionWork {
  int sequence;
  int row, rowCount;
  int position;    // of `row`, but only a bound: the device's step has the true one.
  int blocks;      // offset of the block ids in the step
  int sharedKeys;  // the first ones, which are left to prefill work
  int16_t part, parts;
  int firstPart;  // where the span's partial results start in scratch memory
};

// kPrefillQueries of some rows' queries for each KV head, and one part of their keys. The rows are a longer sequence's,
// or those of neighbouring spans whose first `position` keys are in the same blocks, and so are read once for all.
struct alignas(16) PrefillWork {
  int row, rowCount, position, blocks;
  int firstQuery;
  bool shared;
  int16_t part = 0, parts = 1;
  int firstPart = kUnmerged;  // where its partial results start in scratch memory
};
static_assert(sizeof(PrefillWork) == sizeof(AttentionWork));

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

struct AttentionBudget {
  int multiprocessors;
  bool deterministic;
  int blocksPerPart = 1;
  int spanRows = kPrefillQueries;
  int kvHeads = 0, groupSize = 0, headSize = 0, blockSize = 0;
  bool windowed = false;

  // For a program with the ops of both.
  void include(const AttentionBudget& other);

  // The parts that give each multiprocessor a block.
  int round() const { return multiprocessors / blocksPerPart; }
  // A few spans share one round. More get a part each, and two rounds to share.
  int mostParts(int spans) const { return 2 * spans <= round() ? round() : spans + 2 * round(); }
  // Of spans with more than one. Segments are not fitted to the step, so they may go past `mostParts`.
  int mostSplitParts() const { return (deterministic ? kMostSpareRounds : 2) * round() + 1; }
  int mostMergedBlocks() const { return kMostPrefillRounds * multiprocessors; }
};

AttentionBudget budgetOf(const Context& context, const AttentionOp& op);
StepShape planStep(const Step& step, AttentionBudget budget, StepPlan& plan);

}  // namespace octavo::cuda
