// One task for each output.
#include "core/ops/sample.h"
#include "cpu/kernels/draw.h"
#include "cpu/kernels/kernels.h"

namespace octavo::cpu::OCTAVO_ISA {
namespace {

// `known` is the history up to the output's own token. `counts` is scratch.
void adjust(Logits logits, const Step& step, const Sequence& sequence, std::span<const int32_t> known, float* adjusted,
            float* counts) {
  if (sequence.allowedCount == 0) {
    std::ranges::copy(logits, adjusted);
  } else {
    std::fill_n(adjusted, logits.size(), -kInfinity);
    for (const int token : std::span(step.at(sequence.allowed), sequence.allowedCount)) adjusted[token] = logits[token];
  }
  if (sequence.mask != 0) {
    for (int token = 0; token < static_cast<int>(logits.size()); ++token) {
      if (step.masksOut(sequence, token)) adjusted[token] = -kInfinity;
    }
  }
  for (int index = 0; index < sequence.biasCount; ++index) {
    const TokenValue& bias = step.at<TokenValue>(sequence.biases)[index];
    adjusted[bias.token] += bias.value;
  }
  const auto forEachKnown = [&](size_t from, auto visit) {
    for (const uint32_t token : known.subspan(std::min(from, known.size()))) {
      if (token < logits.size()) visit(adjusted[token], counts[token]);
    }
  };
  constexpr float kPenalized = -1;
  forEachKnown(0, [](float&, float& count) { count = 0; });
  forEachKnown(sequence.promptLength, [](float&, float& count) { ++count; });
  forEachKnown(0, [&](float& logit, float& count) {
    if (count == kPenalized) return;
    logit = logit > 0 ? logit / sequence.repetitionPenalty : logit * sequence.repetitionPenalty;
    if (count > 0) logit = logit - sequence.frequencyPenalty * count - sequence.presencePenalty;
    count = kPenalized;
  });
}

void reportLogprobs(Logits logits, float largest, int topCount, Result& result) {
  const float chosen = logits[result.token];
  const auto weightOf = [=](Floats values) { return exponential(values - largest); };
  const auto logTotal = static_cast<float>(std::log(sumOver(logits, weightOf)));
  result.logprob = chosen - largest - logTotal;
  result.rank = 1 + static_cast<int>(weightFrom(logits, std::nextafter(chosen, kInfinity), kCountEach));
  if (topCount == 0) return;
  TokenValue* top = result.top;
  for (int token = 0; token < static_cast<int>(logits.size()); ++token) {
    if (token >= topCount && logits[token] <= top[topCount - 1].value) continue;
    int place = std::min(token, topCount - 1);
    for (; place > 0 && top[place - 1].value < logits[token]; --place) top[place] = top[place - 1];
    top[place] = {token, logits[token]};
  }
  for (TokenValue& entry : std::span(top, topCount)) entry.value = entry.value - largest - logTotal;
}

Result sampleOutput(const SampleOp& op, const Step& step, int index, float* scratch, Verdicts* verdicts) {
  const Output& output = step.output(index);
  const Sequence& sequence = step.sequenceOfRow(output.row);
  const int position = sequence.positionOf(output.row);
  int32_t* history = op.history.row<int32_t>(sequence.slot);
  const Logits logits(op.logits.row<float>(index), op.vocabulary);
  const TokenValue largest = findLargest(logits);

  const auto draw = [&] {
    Logits adjusted = logits;
    TokenValue best = largest;
    if (sequence.adjustsLogits()) {
      float* copy = scratch + op.vocabulary;
      adjust(logits, step, sequence, std::span(history, position + 1), copy, scratch);
      adjusted = Logits(copy, op.vocabulary);
      best = findLargest(adjusted);
    }
    if (!std::isfinite(best.value)) return kFailedToken;
    if (!(sequence.temperature > 0)) return best.token;
    return Draw(sequence, best, scratch, reinterpret_cast<int32_t*>(scratch + 2 * op.vocabulary))
        .from(adjusted, position);
  };

  Result result{.token = kFailedToken};
  if (std::isfinite(largest.value)) result.token = output.draws ? draw() : history[position + 1];
  if (result.token < 0 || result.token >= op.vocabulary) result.token = kFailedToken;
  if (output.draws) {
    result.accepted = judgeDraft(sequence, output.row, result.token, history, verdicts);
    history[position + 1] = std::max(result.token, 0);
  }
  if (result.token != kFailedToken && output.topCount >= 0)
    reportLogprobs(logits, largest.value, output.topCount, result);
  return result;
}

}  // namespace

Kernel compile(const SampleOp& op, Workspace& workspace) {
  workspace.local.reserve(sizeof(float) * (3 * op.vocabulary + kLanes));
  return [op, &workspace](const Step& step) {
    workspace.pool.forEach(step.outputs, [&](int index, int thread) {
      workspace.results[index] =
          sampleOutput(op, step, index, workspace.local.as<float>(thread), workspace.verdicts.data());
    });
  };
}

}  // namespace octavo::cpu::OCTAVO_ISA
