// 128-bit vectors, which the compiler maps to SSE2, NEON or scalar code.
#pragma once

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "cpu/isa/types.h"

namespace octavo::cpu::portable {

constexpr int kLanes = 4;
constexpr int kAccumulators = 12;
using Floats = Vector<float, kLanes>;

inline Floats multiplyAdd(Floats a, Floats b, Floats c) {
#ifdef __aarch64__
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

inline Floats widenHalves(Vector<uint16_t, kLanes> halves) {
  using Ints = Vector<int32_t, kLanes>;
  const Ints bits = __builtin_convertvector(halves, Ints);
  const Ints magnitude = bits & 0x7fff;
  const Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Ints normal = ((magnitude << 13) + ((127 - 15) << 23)) | ((magnitude >= 0x7c00) & 0x7f800000);
  return (Floats)((magnitude < 0x400 ? subnormal : normal) | (bits ^ magnitude) << 16);
}

constexpr float kF8Gain = 1;
constexpr int f8IndexInStep(unsigned lane, unsigned column) { return lane * kStepDepth + column; }

// The bits of an f8, moved to their places in a float, are its value times 2^-120. The NaN code reads as 480.
inline Floats widenF8(const F8* step, int column) {
  const auto topBytes = (Vector<int32_t, kLanes>)(loadUnaligned<Vector<uint32_t, kLanes>>(step) << (24 - 8 * column));
  return (Floats)(topBytes >> 4 & static_cast<int32_t>(0x87f00000)) * 0x1p120f;
}

// The same holds for FP4, with 2^-126.
inline Floats widenF4(Vector<uint32_t, kLanes> codes) {
  return (Floats)((Vector<int32_t, kLanes>)(codes << 28) >> 6 & static_cast<int32_t>(0x81c00000)) * 0x1p126f;
}

}  // namespace octavo::cpu::portable
