// Sampling noise as a pure function of (seed, position, token), so that batching cannot change a seeded draw.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/step.h"

namespace octavo {

class Noise {
 public:
  OCTAVO_SHARED Noise(const Sequence& sequence, int position) {
    const uint64_t seed = static_cast<uint64_t>(sequence.seedHigh) << 32 | sequence.seedLow;
    key_ = mix(mix(seed) + kGolden * static_cast<uint64_t>(position + 1));
  }

  // Gumbel noise. Winners come from small `uniform`, where a float is finest.
  OCTAVO_SHARED float operator()(int token) const { return -logf(-log1pf(-uniform(token))); }

  // The noise is below -log(uniform), which rules most tokens out with no logarithm.
  OCTAVO_SHARED float uniform(int token) const {
    const auto bits = static_cast<uint32_t>(mix(key_ + kGolden * static_cast<uint64_t>(token + 1)) >> 32);
    const float share = (static_cast<float>(bits) + 0.5f) * 0x1p-32f;
    return share < 1 ? share : 1 - 0x1p-24f;
  }

 private:
  static constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

  // SplitMix64's finaliser.
  OCTAVO_SHARED static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  uint64_t key_;
};

}  // namespace octavo
