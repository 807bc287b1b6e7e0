// One task for each output. Nothing is sorted: top-k and top-p find their cuts by bisection.
#include <bit>
#include <span>

#include "core/noise.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

namespace octavo::cpu::OCTAVO_ISA {
namespace {

using Logits = std::span<const float>;

// Calls visit(first token, values), with -infinity past the end.
template <typename Visit>
void forEachVector(Logits logits, Visit visit) {
  const int count = static_cast<int>(logits.size());
  int first = 0;
  for (; first + kLanes <= count; first += kLanes) visit(first, load(&logits[first]));
  if (first == count) return;
  visit(first, kLaneIndex < count - first ? loadSome(&logits[first], count - first) : splat(-kInfinity));
}

// The first of the largest values. It is not finite if any value is NaN, or if there is nothing to draw.
TokenValue findLargest(Logits logits) {
  Floats largest = splat(-kInfinity);
  Ints firsts = {};
  forEachVector(logits, [&](int first, Floats values) {
    values = smaller(splat(kInfinity), values);
    firsts = values > largest ? Ints{} + first : firsts;
    largest = larger(largest, values);
  });
  TokenValue best{static_cast<int>(logits.size()), largestLane(largest)};
  for (int lane = 0; lane < kLanes; ++lane) {
    if (largest[lane] == best.value) best.token = std::min(best.token, firsts[lane] + lane);
  }
  return best;
}

// Maps floats to integers in the same order, and back.
int32_t flipNegative(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }

// Adds up term(first token, values). Blocks are added in double precision, as small terms vanish in a long FP32 sum.
template <typename Term>
double sumOver(Logits logits, Term term) {
  constexpr size_t kBlock = 64 * kLanes;
  double total = 0;
  for (size_t start = 0; start < logits.size(); start += kBlock) {
    Floats sums = {};
    forEachVector(logits.subspan(start, std::min(kBlock, logits.size() - start)),
                  [&](int first, Floats values) { sums += term(start + first, values); });
    total += sumOfLanes(sums);
  }
  return total;
}

// The sum of weightsAt(first token) over the logits that are at least `cut`.
template <typename Weights>
double weightFrom(Logits logits, float cut, Weights weightsAt) {
  return sumOver(logits, [&](size_t first, Floats values) { return values >= cut ? weightsAt(first) : Floats{}; });
}

constexpr auto kOnes = [](size_t) { return splat(1); };

// The highest cut from `lowest` to `highest` that keeps a weight of `goal`; `lowest` if none does.
template <typename Weights>
float highestCut(Logits logits, float lowest, float highest, double goal, Weights weightsAt) {
  const auto valueOf = [](int64_t key) { return std::bit_cast<float>(flipNegative(static_cast<int32_t>(key))); };
  int64_t low = flipNegative(std::bit_cast<int32_t>(lowest)), high = flipNegative(std::bit_cast<int32_t>(highest));
  while (low < high) {
    const int64_t middle = low + (high - low + 1) / 2;
    if (weightFrom(logits, valueOf(middle), weightsAt) >= goal) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return valueOf(low);
}

// `known` is the history up to the output's own token. `counts` is scratch.
void adjust(Logits logits, const Step& step, const Sequence& sequence, std::span<const int32_t> known, float* adjusted,
            float* counts) {
  if (sequence.allowedCount == 0) {
    std::ranges::copy(logits, adjusted);
  } else {
    std::fill_n(adjusted, logits.size(), -kInfinity);
    for (const int token : std::span(step.at(sequence.allowed), sequence.allowedCount)) adjusted[token] = logits[token];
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

// Draws at a temperature above zero. `weights` is scratch.
int drawWithNoise(Logits logits, TokenValue largest, const Sequence& sequence, int position, float* weights) {
  const float temperature = sequence.temperature;
  forEachVector(logits, [&](int first, Floats values) {
    store(weights + first, exponential((values - largest.value) / temperature));
  });
  const auto weightsAt = [weights](size_t first) { return load(weights + first); };
  float cut = std::numeric_limits<float>::lowest();
  if (sequence.minP > 0) cut = std::max(cut, largest.value + temperature * std::log(sequence.minP));
  if (sequence.topK > 0) cut = highestCut(logits, cut, largest.value, sequence.topK, kOnes);
  if (sequence.topP < 1) {
    cut = highestCut(logits, cut, largest.value, sequence.topP * weightFrom(logits, cut, weightsAt), weightsAt);
  }

  // To beat a score s, a token needs uniform < weight · exp(-s). The margin covers rounding in that test.
  const Noise noise(sequence, position);
  const auto barOf = [](float score) { return 0.99f * std::exp(score); };
  TokenValue best{largest.token, noise(largest.token)};
  float bar = barOf(best.value);
  for (int token = 0; token < static_cast<int>(logits.size()); ++token) {
    if ((noise.uniform(token) * bar > weights[token]) | (logits[token] < cut)) continue;
    const float score = (logits[token] - largest.value) / temperature + noise(token);
    if (score > best.value || (score == best.value && token < best.token)) {
      best = {token, score};
      bar = barOf(score);
    }
  }
  return best.token;
}

void reportLogprobs(Logits logits, float largest, int topCount, Result& result) {
  const float chosen = logits[result.token];
  const auto weightOf = [=](size_t, Floats values) { return exponential(values - largest); };
  const auto logTotal = static_cast<float>(std::log(sumOver(logits, weightOf)));
  result.logprob = chosen - largest - logTotal;
  result.rank = 1 + static_cast<int>(weightFrom(logits, std::nextafter(chosen, kInfinity), kOnes));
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

Result sampleOutput(const SampleOp& op, const Step& step, int index, float* scratch) {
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
      float* copy = scratch + paddedToLanes(op.vocabulary);
      adjust(logits, step, sequence, std::span(history, position + 1), copy, scratch);
      adjusted = Logits(copy, op.vocabulary);
      best = findLargest(adjusted);
    }
    if (!std::isfinite(best.value)) return kFailedToken;
    return sequence.temperature > 0 ? drawWithNoise(adjusted, best, sequence, position, scratch) : best.token;
  };

  Result result{.token = kFailedToken};
  if (std::isfinite(largest.value)) result.token = output.draws ? draw() : history[position + 1];
  if (result.token < 0 || result.token >= op.vocabulary) result.token = kFailedToken;
  if (output.draws) history[position + 1] = std::max(result.token, 0);
  if (result.token != kFailedToken && output.topCount >= 0)
    reportLogprobs(logits, largest.value, output.topCount, result);
  return result;
}

}  // namespace

Kernel compile(const SampleOp& op, Workspace& workspace) {
  workspace.local.reserve(2 * sizeof(float) * paddedToLanes(op.vocabulary));
  return [op, &workspace](const Step& step) {
    workspace.pool.forEach(step.outputs, [&](int index, int thread) {
      workspace.results[index] = sampleOutput(op, step, index, workspace.local.as<float>(thread));
    });
  };
}

}  // namespace octavo::cpu::OCTAVO_ISA
