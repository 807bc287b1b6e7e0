// 128-bit vectors, which the compiler maps to SSE2, NEON or scalar code.
#pragma once

#include "cpu/isa/types.h"

namespace octavo::cpu::portable {

constexpr int kLanes = 4;
constexpr int kAccumulators = 12;
using Floats = Vector<float, kLanes>;

inline Floats multiplyAdd(Floats a, Floats b, Floats c) { return a * b + c; }

inline Floats widenHalves(Vector<uint16_t, kLanes> halves) {
  using Ints = Vector<int32_t, kLanes>;
  const Ints bits = __builtin_convertvector(halves, Ints);
  const Ints magnitude = bits & 0x7fff;
  const Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Ints normal = ((magnitude << 13) + ((127 - 15) << 23)) | ((magnitude >= 0x7c00) & 0x7f800000);
  return (Floats)((magnitude < 0x400 ? subnormal : normal) | (bits ^ magnitude) << 16);
}

}  // namespace octavo::cpu::portable
