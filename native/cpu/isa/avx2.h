// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "cpu/isa/types.h"

namespace octavo::cpu::avx2 {

constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
using Floats = Vector<float, kLanes>;

inline Floats multiplyAdd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats widenHalves(Vector<uint16_t, kLanes> halves) { return _mm256_cvtph_ps((__m128i)halves); }

constexpr float kF8Gain = 256;
// Two columns have the low bytes of 16-bit words, and two the high bytes. Neither needs a shuffle to widen.
constexpr int f8IndexInStep(unsigned lane, unsigned column) { return (column % 2 * kLanes + lane) * 2 + column / 2; }

// The bits of an f8, moved to their places in an f16, are its value / 256. The NaN code reads as 480. Going through
// f16 avoids FP32 subnormals, which Intel's cores handle in microcode.
inline Floats widenF8(const F8* step, int column) {
  const __m256i codes = loadUnaligned<__m256i>(step);
  const __m256i moved =
      column < 2 ? _mm256_maddubs_epi16(_mm256_set1_epi16(1 << 7), codes) : _mm256_srai_epi16(codes, 1);
  const __m256i halves = moved & _mm256_set1_epi16(~0x407f);
  return _mm256_cvtph_ps(column % 2 == 0 ? _mm256_castsi256_si128(halves) : _mm256_extracti128_si256(halves, 1));
}

// Moving the sign into place brings the other three bits along, so the table holds them too, and they cancel.
inline Floats widenF4(Vector<uint32_t, kLanes> codes) {
  using Words = Vector<uint32_t, kLanes>;
  constexpr Floats kMagnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const Words table = (Words)kMagnitudes ^ Words{0, 1, 2, 3, 4, 5, 6, 7} << 28;
  return (Floats)((Words)_mm256_permutevar8x32_epi32((__m256i)table, (__m256i)codes) ^ codes << 28);
}

}  // namespace octavo::cpu::avx2
