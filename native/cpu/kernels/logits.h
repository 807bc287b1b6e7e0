// Passes over one row of logits.
#pragma once

#include <span>

#include "core/step.h"
#include "cpu/kernels/convert.h"

namespace octavo::cpu::OCTAVO_ISA {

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
inline TokenValue findLargest(Logits logits) {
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

// Adds up term(values). Blocks are added in double precision, as small terms vanish in a long FP32 sum.
template <typename Term>
double sumOver(Logits logits, Term term) {
  constexpr size_t kBlock = 64 * kLanes;
  double total = 0;
  for (size_t start = 0; start < logits.size(); start += kBlock) {
    Floats sums = {};
    forEachVector(logits.subspan(start, std::min(kBlock, logits.size() - start)),
                  [&](int, Floats values) { sums += term(values); });
    total += sumOfLanes(sums);
  }
  return total;
}

// The sum of weigh(values) over the logits that are at least `cut`.
template <typename Weigh>
double weightFrom(Logits logits, float cut, Weigh weigh) {
  return sumOver(logits, [=](Floats values) { return values >= cut ? weigh(values) : Floats{}; });
}

constexpr auto kCountEach = [](Floats) { return splat(1); };

}  // namespace octavo::cpu::OCTAVO_ISA
