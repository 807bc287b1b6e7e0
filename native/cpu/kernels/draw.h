// A draw at a temperature above zero. Nothing is sorted: a few passes find a floor that leaves a short list of
// candidates, top-k finds its cut in that list by bisection, and top-p only checks the winner.
#pragma once

#include <bit>

#include "core/noise.h"
#include "cpu/kernels/logits.h"

namespace octavo::cpu::OCTAVO_ISA {

// The highest cut from `lowest` to `highest` that keeps `count` logits; `lowest` if none does.
inline float highestCut(Logits logits, float lowest, float highest, int count) {
  // Maps the bits of floats to integers in the same order, and back.
  const auto flipNegative = [](int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; };
  const auto valueOf = [&](int64_t key) { return std::bit_cast<float>(flipNegative(static_cast<int32_t>(key))); };
  int64_t low = flipNegative(std::bit_cast<int32_t>(lowest)), high = flipNegative(std::bit_cast<int32_t>(highest));
  while (low < high) {
    const int64_t middle = low + (high - low + 1) / 2;
    if (weightFrom(logits, valueOf(middle), kCountEach) >= count) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return valueOf(low);
}

class Draw {
 public:
  // `values` and `tokens` are scratch as long as the logits, and `tokens` has room for a vector more.
  Draw(const Sequence& sequence, TokenValue largest, float* values, int32_t* tokens)
      : sequence_(sequence), largest_(largest), values_(values), tokens_(tokens) {}

  int from(Logits logits, int position) const {
    const auto probability = [largest = largest_.value, temperature = sequence_.temperature](Floats values) {
      return exponential((values - largest) / temperature);
    };
    const int topK = sequence_.topK;
    const bool cutsMass = sequence_.topP < 1;
    float cut = cutAt(sequence_.minP > 0 ? std::min(-std::log(sequence_.minP), kFarthest) : kFarthest);
    double mass = 0;
    if (topK > 0) {
      cut = roughCut(logits, cut, topK, kCountEach);
    } else if (cutsMass) {
      mass = weightFrom(logits, cut, probability);
      cut = roughCut(logits, cut, sequence_.topP * mass, probability);
    }
    const Logits candidates = listFrom(logits, cut);
    if (topK > 0) {
      cut = highestCut(candidates, cut, largest_.value, topK);
      mass = weightFrom(candidates, cut, probability);
    }
    // A winner is in top-p's set if the likelier tokens do not fill it. Otherwise only those can be, and draw again.
    for (const Noise noise(sequence_, position);;) {
      const int token = winnerOf(candidates, cut, noise, probability);
      if (!cutsMass || logits[token] == largest_.value) return token;
      cut = std::nextafter(logits[token], kInfinity);
      if (weightFrom(candidates, cut, probability) < sequence_.topP * mass) return token;
    }
  }

 private:
  // In nats below the best token. No noise lifts a token from further down, and the mass there is below 1e-8.
  static constexpr float kFarthest = 32;

  float cutAt(float nats) const {
    return std::max(std::numeric_limits<float>::lowest(), largest_.value - sequence_.temperature * nats);
  }

  // Some cut from `lowest` up that keeps a weight of `goal`, and not far more.
  template <typename Weigh>
  float roughCut(Logits logits, float lowest, double goal, Weigh weigh) const {
    for (float nats = 2; nats < kFarthest && cutAt(nats) > lowest; nats *= 2) {
      if (weightFrom(logits, cutAt(nats), weigh) >= goal) return cutAt(nats);
    }
    return lowest;
  }

  Logits listFrom(Logits logits, float cut) const {
    size_t count = 0;
    forEachVector(logits, [&](int first, Floats values) {
      if (largestLane(values) < cut) return;
      if (-largestLane(-values) >= cut) {
        const Ints tokens = kLaneIndex + first;
        store(values_ + count, values), std::memcpy(tokens_ + count, &tokens, sizeof tokens);
        count += kLanes;
        return;
      }
      for (int token = first; token < std::min<int>(first + kLanes, logits.size()); ++token) {
        values_[count] = logits[token];
        tokens_[count] = token;
        count += logits[token] >= cut;
      }
    });
    std::fill_n(tokens_ + count, kLanes, 0);
    return {values_, count};
  }

  // To beat a score s, a token needs uniform < probability · exp(-s). The margin covers rounding in that test.
  template <typename Weigh>
  int winnerOf(Logits candidates, float cut, const Noise& noise, Weigh probability) const {
    const auto barOf = [](float score) { return 0.99f * std::exp(score); };
    TokenValue best{largest_.token, noise(largest_.token)};
    float bar = barOf(best.value);
    forEachVector(candidates, [&](int first, Floats values) {
      if (largestLane(values) < cut) return;
      const Floats weights = values >= cut ? probability(values) : Floats{};
      float uniforms[kLanes];
#pragma GCC unroll 1  // or it would not become vector code
      for (int lane = 0; lane < kLanes; ++lane) uniforms[lane] = noise.uniform(tokens_[first + lane]);
      if (largestLane(weights - load(uniforms) * bar) < 0) return;
      for (int lane = 0; lane < std::min<int>(kLanes, candidates.size() - first); ++lane) {
        const int token = tokens_[first + lane];
        if (values[lane] < cut || uniforms[lane] * bar > weights[lane]) continue;
        const float score = (values[lane] - largest_.value) / sequence_.temperature + noise(token);
        if (score < best.value || (score == best.value && token > best.token)) continue;
        best = {token, score};
        bar = barOf(score);
      }
    });
    return best.token;
  }

  const Sequence& sequence_;
  TokenValue largest_;
  float* values_;
  int32_t* tokens_;
};

}  // namespace octavo::cpu::OCTAVO_ISA
