// Arithmetic on the vectors of whichever instruction set this file is being compiled for.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "core/tensor.h"
#include OCTAVO_ISA_HEADER

namespace octavo::cpu::OCTAVO_ISA {

using Ints = Vector<int32_t, kLanes>;
using Words = Vector<uint32_t, kLanes>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr Ints kLaneIndex = []<int... Lane>(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}(std::make_integer_sequence<int, kLanes>());

// Subtracting zero changes no value, not even -0, so this compiles to a plain broadcast.
inline Floats splat(float value) { return value - Floats{}; }
inline Floats load(const float* source) { return loadUnaligned<Floats>(source); }
inline void store(float* target, Floats values) { std::memcpy(target, &values, sizeof values); }

inline Floats absolute(Floats values) { return (Floats)((Words)values & 0x7fffffff); }
// Where `candidate` is NaN, these keep `bound`.
inline Floats larger(Floats bound, Floats candidate) { return candidate > bound ? candidate : bound; }
inline Floats smaller(Floats bound, Floats candidate) { return candidate < bound ? candidate : bound; }

// Combines all lanes, halving the width each time.
template <int Width = kLanes, typename Combine>
float foldLanes(Vector<float, Width> values, Combine combine) {
  if constexpr (Width == 2) {
    return combine(values[0], values[1]);
  } else {
    Vector<float, Width / 2> halves[2];
    std::memcpy(halves, &values, sizeof values);
    return foldLanes<Width / 2>(combine(halves[0], halves[1]), combine);
  }
}

inline float sumOfLanes(Floats values) {
  return foldLanes(values, [](auto a, auto b) { return a + b; });
}

inline float largestLane(Floats values) {
  return foldLanes(values, [](auto a, auto b) { return a > b ? a : b; });
}

// Coefficients go from the highest power down.
template <typename... Rest>
Floats polynomial(Floats x, float leading, Rest... rest) {
  Floats sum = splat(leading);
  ((sum = multiplyAdd(sum, x, splat(rest))), ...);
  return sum;
}

// Within 2 ulp from -87 to 88, zero below, and saturated above. NaN stays NaN, and 0 gives exactly 1.
inline Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
  const Floats clamped = smaller(x, splat(88));
  const Floats shifted = multiplyAdd(clamped, splat(1.44269504f), splat(kRounder));
  const Floats twos = shifted - kRounder;
  const Floats rest = multiplyAdd(twos, splat(-kLn2Low), multiplyAdd(twos, splat(-kLn2High), clamped));
  const Floats series = polynomial(rest, 1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f);
  return x < -87.f ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

struct SineCosine {
  Floats sine, cosine;
};

// Whole quarter turns are removed in double precision, as rotary angles reach millions of radians.
inline SineCosine sineCosine(Floats angle) {
  using Doubles = Vector<double, kLanes>;
  constexpr double kRounder = 0x1.8p52;
  const Doubles wide = __builtin_convertvector(angle, Doubles);
  const Doubles quarters = (wide * M_2_PI + kRounder) - kRounder;
  const Ints quadrant = __builtin_convertvector(quarters, Ints);
  const Floats x = __builtin_convertvector(wide - quarters * M_PI_2, Floats);
  const Floats sine = x * polynomial(x * x, 1.f / 362880, -1.f / 5040, 1.f / 120, -1.f / 6, 1.f);
  const Floats cosine = polynomial(x * x, -1.f / 3628800, 1.f / 40320, -1.f / 720, 1.f / 24, -0.5f, 1.f);
  const Floats sign = (quadrant & 2) != 0 ? splat(-1) : splat(1);
  const Ints swapped = (quadrant & 1) != 0;
  return {sign * (swapped ? cosine : sine), sign * (swapped ? -sine : cosine)};
}

}  // namespace octavo::cpu::OCTAVO_ISA
