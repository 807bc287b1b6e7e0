#include "cuda/step_plan.h"

#include <algorithm>

namespace octavo::cuda {

// Combining parts costs about as much as attending to this many keys.
constexpr int kShortestPart = 192;

StepShape planStep(const Step& step, DecodeBudget budget, StepPlan& plan) {
  int64_t decodeKeys = 0;
  int decoded = 0;
  for (int i = 0; i < step.sequences; i++) {
    if (step.sequence(i).rowCount == 1) decodeKeys += step.sequence(i).position + 1, decoded++;
  }
  // Sequences round their parts down, but to at least one, so this many whole parts stay within the budget.
  const int64_t wholeParts = budget.mostParts(decoded) - decoded + 1;
  const int partKeys = static_cast<int>(std::max<int64_t>(kShortestPart, ceilDivide(decodeKeys, wholeParts)));

  auto* const decode = const_cast<AttentionWork*>(plan.work());
  AttentionWork* next = decode;
  int firstPart = 0;
  for (int i = 0; i < step.sequences; i++) {
    const Sequence& sequence = step.sequence(i);
    if (sequence.rowCount > 1) continue;
    const int parts = std::clamp((sequence.position + 1) / partKeys, 1, 64);
    for (int part = 0; part < parts; part++) {
      *next++ = {i, sequence.firstRow, 1, sequence.position, sequence.blocks, part, parts, firstPart};
    }
    if (parts > 1) firstPart += parts;
  }

  AttentionWork* const prefill = next;
  for (int i = 0; i < step.sequences; i++) {
    const Sequence& sequence = step.sequence(i);
    if (sequence.rowCount == 1) continue;
    for (int done = 0; done < sequence.rowCount; done += kPrefillSpanTokens) {
      const int rowCount = std::min(kPrefillSpanTokens, sequence.rowCount - done);
      *next++ = {i, sequence.firstRow + done, rowCount, sequence.position + done, sequence.blocks, 0, 1, 0};
    }
  }

  // Longest first, so that the card does not end on one long block.
  const auto longer = [](const AttentionWork& a, const AttentionWork& b) {
    return a.position / a.parts > b.position / b.parts;
  };
  std::sort(decode, prefill, longer);
  std::sort(prefill, next, longer);
  plan.decodeCount = static_cast<int>(prefill - decode);
  return {step.tokens,    step.outputs, plan.decodeCount, static_cast<int>(next - prefill), decoded,
          next > prefill, &step};
}

}  // namespace octavo::cuda
