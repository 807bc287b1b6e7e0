#include "cuda/attention/plan.h"

#include <algorithm>
#include <span>
#include <tuple>
#include <vector>

namespace octavo::cuda {
namespace {

// Combining parts costs about as much as attending to this many keys.
constexpr int kShortestPart = 192;
constexpr int kMostEvenParts = 64;
// Sharing keys costs each block as much as some of their dimensions, and the step three more kernels a layer and its
// graph, which is worth some keys that one block reads.
constexpr int kSharingDimensions = 64 << 10, kFewestSavedKeys = 300 << 10;

bool isDecoded(const Sequence& sequence, AttentionBudget budget) {
  return budget.deterministic || sequence.rowCount <= kGraphSequenceRows;
}

AttentionWork* listSpans(const Step& step, AttentionBudget budget, AttentionWork* next) {
  for (int i = 0; i < step.sequences && budget.kvHeads > 0; i++) {
    const Sequence& sequence = step.sequence(i);
    if (!isDecoded(sequence, budget)) continue;
    for (int done = 0; done < sequence.rowCount; done += budget.spanRows) {
      const int rowCount = std::min(budget.spanRows, sequence.rowCount - done);
      *next++ = {i, sequence.firstRow + done, rowCount, sequence.position + done, sequence.blocks, 0, 0, 1, 0};
    }
  }
  return next;
}

int keysOf(const AttentionWork& span) { return span.position + span.rowCount - span.sharedKeys; }

void addPrefillWork(std::vector<PrefillWork>& list, PrefillWork rows, AttentionBudget budget) {
  for (; rows.firstQuery < rows.rowCount * budget.groupSize; rows.firstQuery += kPrefillQueries) list.push_back(rows);
}

// How many of the first span's first `most` keys the other has too, in whole tiles that earlier steps cached.
int commonKeys(const Step& step, int blockSize, const AttentionWork& first, const AttentionWork& other, int most) {
  const Sequence& sequence = step.sequence(other.sequence);
  const int32_t *own = step.at(first.blocks),
                blocks = std::min(most, sequence.position - sequence.pendingDrafts) / blockSize;
  return (std::mismatch(own, own + blocks, step.at(other.blocks)).first - own) * blockSize / kPrefillKeys *
         kPrefillKeys;
}

// A run of spans grows while that saves reads.
std::vector<PrefillWork> shareKeys(const Step& step, std::span<AttentionWork> spans, AttentionBudget budget) {
  std::vector<PrefillWork> list;
  int64_t savedKeys = 0;
  for (auto first = spans.begin(), end = first; first != spans.end(); first = end) {
    const int cost = kSharingDimensions / budget.headSize;
    int keys = commonKeys(step, budget.blockSize, *first, *first, INT32_MAX), endRow = first->row + first->rowCount;
    for (end++; end != spans.end() && end->row == endRow && endRow + end->rowCount <= kMostSharingRows; end++) {
      const int common = commonKeys(step, budget.blockSize, *first, *end, keys);
      if (common <= cost || int64_t{common} * (end - first) < int64_t{keys} * (end - first - 1)) break;
      keys = common, endRow += end->rowCount;
    }
    const int rows = endRow - first->row, count = ceilDivide(rows * budget.groupSize, kPrefillQueries);
    const int64_t saved = ((end - first) * budget.blocksPerPart - count * budget.kvHeads) * (keys - cost);
    const bool fits =
        endRow <= kMostSharingRows && int(list.size() + count) * budget.kvHeads <= budget.mostMergedBlocks();
    if (keys <= cost || saved <= 0 || !fits) continue;
    addPrefillWork(list, {first->row, rows, keys, first->blocks, 0, true}, budget);
    for (AttentionWork& span : std::span(first, end)) span.sharedKeys = keys;
    savedKeys += saved;
  }
  if (savedKeys >= kFewestSavedKeys) return list;
  for (AttentionWork& span : spans) span.sharedKeys = 0;
  return {};
}

// Makes each long span its own first part, and lists the other parts after the spans. Returns their end.
AttentionWork* splitSpans(std::span<AttentionWork> spans, AttentionBudget budget) {
  int64_t keys = 0;
  for (const AttentionWork& span : spans) keys += keysOf(span);
  // Spans round their parts down, but to at least one, so this many whole parts stay within the budget.
  const int64_t wholeParts = budget.mostParts(spans.size()) - spans.size() + 1;
  const int partKeys = static_cast<int>(std::max<int64_t>(kShortestPart, ceilDivide(keys, wholeParts)));

  AttentionWork* next = spans.data() + spans.size();
  int splitParts = 0;
  for (AttentionWork& span : spans) {
    const int evenParts = std::min(keysOf(span) / partKeys, kMostEvenParts);
    if (evenParts < 2) continue;
    const int parts = budget.deterministic ? segmentOf(keysOf(span) - 1) + 1 : evenParts;
    if (splitParts + parts > budget.mostSplitParts()) continue;
    span.parts = parts, span.firstPart = splitParts;
    splitParts += parts;
    for (int part = 1; part < parts; part++) (*next++ = span).part = part;
  }
  return next;
}

// So that the card does not end on one long block. Later segments are the longer ones.
void sortLongestFirst(AttentionWork* first, AttentionWork* end) {
  std::sort(first, end, [](const AttentionWork& a, const AttentionWork& b) {
    return std::pair(keysOf(a) / a.parts, a.part) > std::pair(keysOf(b) / b.parts, b.part);
  });
}

// Splits and orders prefill work in place. Costs are in tiles of keys.
class PrefillPlanner {
 public:
  PrefillPlanner(std::span<PrefillWork> work, AttentionBudget budget) : budget_(budget), work_(work) {}

  // Returns the count of all work, and of what is split.
  std::pair<int, int> plan() {
    if (work_.empty()) return {0, 0};
    const int partTiles = bestPartTiles();
    PrefillWork* next = work_.data() + work_.size();
    int splitParts = 0;
    for (PrefillWork& work : work_) {
      work.parts = ceilDivide(tilesOf(work), partTiles);
      if (work.parts == 1 && !work.shared) continue;
      work.firstPart = splitParts, splitParts += work.parts;
      for (int part = 1; part < work.parts; part++) (*next++ = work).part = part;
    }
    // Blocks that run together then share their keys through L2.
    std::sort(work_.data(), next, [&](const PrefillWork& a, const PrefillWork& b) { return orderOf(a) < orderOf(b); });
    return {next - work_.data(), splitParts};
  }

 private:
  // Of starting a block and storing its means, and of the kernel that merges.
  static constexpr int kBlockCost = 1, kMergeCost = 6;

  int tilesOf(const PrefillWork& work) const {
    const int rows =
        work.shared ? 0 : std::min(work.rowCount, ceilDivide(work.firstQuery + kPrefillQueries, budget_.groupSize));
    return ceilDivide(work.position + rows, kPrefillKeys);
  }

  std::tuple<bool, int, int> orderOf(const PrefillWork& work) const {
    return {work.firstPart == kUnmerged, work.part, -tilesOf(work)};
  }

  int bestPartTiles() const {
    int longest = 0;
    for (const PrefillWork& work : work_) longest = std::max(longest, tilesOf(work));
    std::pair best(costOf(longest), longest);
    for (int parts = 2; parts <= std::min(longest, kMostEvenParts); parts++) {
      const int partTiles = ceilDivide(longest, parts);
      const int64_t cost = costOf(partTiles);
      if (cost == kTooManyParts) break;
      if (cost + kMergeCost < best.first) best = {cost + kMergeCost, partTiles};
    }
    return best.second;
  }

  // The card takes whole rounds for the long blocks, and the short ones fill its gaps.
  int64_t costOf(int partTiles) const {
    int64_t total = 0, longBlocks = 0, splitBlocks = 0;
    for (const PrefillWork& work : work_) {
      const int tiles = tilesOf(work), parts = ceilDivide(tiles, partTiles);
      total += (tiles + parts * kBlockCost) * budget_.kvHeads;
      if (4 * tiles > 3 * parts * partTiles) longBlocks += parts * budget_.kvHeads;
      if (parts > 1 || work.shared) splitBlocks += parts * budget_.kvHeads;
    }
    const int64_t multiprocessors = budget_.multiprocessors;
    if (splitBlocks > budget_.mostMergedBlocks()) return kTooManyParts;
    return std::max(total / multiprocessors, ceilDivide(longBlocks, multiprocessors) * (partTiles + kBlockCost));
  }

  static constexpr int64_t kTooManyParts = INT64_MAX;
  const AttentionBudget budget_;
  std::span<PrefillWork> work_;
};

}  // namespace

void AttentionBudget::include(const AttentionBudget& other) {
  blocksPerPart = std::max(blocksPerPart, other.blocksPerPart), spanRows = std::min(spanRows, other.spanRows);
  kvHeads = std::max(kvHeads, other.kvHeads), groupSize = std::max(groupSize, other.groupSize);
  headSize = other.headSize, blockSize = other.blockSize, windowed |= other.windowed;
}

StepShape planStep(const Step& step, AttentionBudget budget, StepPlan& plan) {
  auto* const decode = const_cast<AttentionWork*>(plan.work());
  const std::span spans(decode, listSpans(step, budget, decode));
  std::vector<PrefillWork> whole;
  if (!budget.deterministic && !budget.windowed) whole = shareKeys(step, spans, budget);
  bool appends = !whole.empty();
  plan.mostDecodedRows = 0;
  for (const Sequence& sequence : std::span(&step.sequence(0), step.sequences)) {
    appends |= sequence.rowCount > kGraphSequenceRows;
    if (isDecoded(sequence, budget)) {
      plan.mostDecodedRows = std::max(plan.mostDecodedRows, sequence.rowCount);
    } else {
      addPrefillWork(whole, {sequence.firstRow, sequence.rowCount, sequence.position, sequence.blocks}, budget);
    }
  }

  AttentionWork* const decodeEnd = splitSpans(spans, budget);
  sortLongestFirst(decode, decodeEnd);
  plan.decodeCount = static_cast<int>(decodeEnd - decode);
  auto* const prefill = reinterpret_cast<PrefillWork*>(decodeEnd);
  const auto [prefillCount, splitCount] =
      PrefillPlanner({prefill, std::ranges::copy(whole, prefill).out}, budget).plan();
  return {step.tokens, step.outputs, plan.decodeCount, prefillCount, static_cast<int>(spans.size()), splitCount,
          appends,     &step};
}

}  // namespace octavo::cuda
