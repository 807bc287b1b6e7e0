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
constexpr int f8IndexInStep(unsigned lane, unsigned column) { return column * kLanes + lane; }

// The bits of an f8, moved to their places in an f16, are its value / 256. The NaN code reads as 480. Going through
// f16 avoids FP32 subnormals, which Intel's cores handle in microcode.
inline Floats widenF8(const F8* step, int column) {
  const __m256i codes = _mm256_cvtepi8_epi16(loadUnaligned<__m128i>(step + column / 2 * 2 * kLanes));
  const __m256i halves = _mm256_slli_epi16(codes, 7) & _mm256_set1_epi16(~0x4000);
  return _mm256_cvtph_ps(column % 2 == 0 ? _mm256_castsi256_si128(halves) : _mm256_extracti128_si256(halves, 1));
}

inline Floats widenF4(Vector<uint32_t, kLanes> codes) {
  constexpr Floats kMagnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return _mm256_or_ps(_mm256_permutevar8x32_ps(kMagnitudes, (__m256i)codes), (Floats)(codes << 28 & 0x80000000));
}

}  // namespace octavo::cpu::avx2
