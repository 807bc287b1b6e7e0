#include "cuda/attention/plan.h"

#include <algorithm>
#include <span>

namespace octavo::cuda {
namespace {

// Combining parts costs about as much as attending to this many keys.
constexpr int kShortestPart = 192;
constexpr int kMostEvenParts = 64;

bool isDecoded(const Sequence& sequence, DecodeBudget budget) {
  return budget.deterministic || sequence.rowCount <= kGraphSequenceRows;
}

AttentionWork* listSpans(const Step& step, DecodeBudget budget, bool decoded, AttentionWork* next) {
  const int spanRows = decoded ? budget.spanRows : kPrefillSpanTokens;
  for (int i = 0; i < step.sequences; i++) {
    const Sequence& sequence = step.sequence(i);
    if (isDecoded(sequence, budget) != decoded) continue;
    for (int done = 0; done < sequence.rowCount; done += spanRows) {
      const int rowCount = std::min(spanRows, sequence.rowCount - done);
      *next++ = {i, sequence.firstRow + done, rowCount, sequence.position + done, sequence.blocks, 0, 1, 0};
    }
  }
  return next;
}

int keysOf(const AttentionWork& span) { return span.position + span.rowCount; }

// Makes each long span its own first part, and lists the other parts after the spans. Returns their end.
AttentionWork* splitSpans(std::span<AttentionWork> spans, DecodeBudget budget) {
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
    return std::pair(a.position / a.parts, a.part) > std::pair(b.position / b.parts, b.part);
  });
}

}  // namespace

StepShape planStep(const Step& step, DecodeBudget budget, StepPlan& plan) {
  auto* const decode = const_cast<AttentionWork*>(plan.work());
  const std::span spans(decode, listSpans(step, budget, true, decode));
  AttentionWork* const prefill = splitSpans(spans, budget);
  AttentionWork* const end = listSpans(step, budget, false, prefill);
  sortLongestFirst(decode, prefill);
  sortLongestFirst(prefill, end);

  bool appends = false;
  plan.decodeCount = static_cast<int>(prefill - decode);
  plan.mostDecodedRows = 0;
  for (int i = 0; i < step.sequences; i++) {
    const Sequence& sequence = step.sequence(i);
    appends |= sequence.rowCount > kGraphSequenceRows;
    if (isDecoded(sequence, budget)) plan.mostDecodedRows = std::max(plan.mostDecodedRows, sequence.rowCount);
  }
  return {
      step.tokens, step.outputs, plan.decodeCount, static_cast<int>(end - prefill), static_cast<int>(spans.size()), 0,
      appends,     &step};
}

}  // namespace octavo::cuda
