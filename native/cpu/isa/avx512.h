// AVX-512 with BF16 and VBMI: Zen 4, Sapphire Rapids and later.
#pragma once

#include <immintrin.h>

#include <bit>

#include "cpu/isa/types.h"

namespace octavo::cpu::avx512 {

constexpr int kLanes = 16;
constexpr int kAccumulators = 24;
using Floats = Vector<float, kLanes>;

inline Floats multiplyAdd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats widenHalves(Vector<uint16_t, kLanes> halves) { return _mm512_maskz_cvtph_ps(-1, (__m256i)halves); }

// The dot-product instruction reads subnormals as zero, so f8 cannot become bf16 by a shift. It goes through a
// table for each byte of the result.
struct alignas(64) F8Tables {
  uint8_t low[128], high[128];

  constexpr F8Tables() : low(), high() {
    for (int code = 0; code < 128; ++code) {
      const int exponent = code >> 3;
      const float value = (exponent == 0 ? code : (8 + code % 8) << (exponent - 1)) * 0x1p-9f;
      const uint32_t bits = code == 127 ? 0x7fc0 : std::bit_cast<uint32_t>(value) >> 16;
      low[code] = bits & 0xff;
      high[code] = bits >> 8;
    }
  }
};
inline constexpr F8Tables kF8Tables;

// Each lane multiplies two neighbours along the depth at once, which is twice the rate of FP32.
#define OCTAVO_PAIR_MATH
struct PairMath {
  using Input = Bf16;
  using Operand = Vector<uint32_t, kLanes>;
  static constexpr int kDepth = 2;

  static Operand broadcast(const Bf16* input) { return (Operand)_mm512_set1_epi32(loadUnaligned<int32_t>(input)); }

  static Operand decode(const Bf16* step, int part) { return loadUnaligned<Operand>(step + part * kDepth * kLanes); }

  static Operand decode(const F8* step, int part) {
    const __m512i codes = load(step);
    const __m512i low = lookUp(kF8Tables.low, codes);
    const __m512i high = lookUp(kF8Tables.high, codes) | (codes & _mm512_set1_epi8(-128));
    return (Operand)(part == 0 ? _mm512_unpacklo_epi8(low, high) : _mm512_unpackhi_epi8(low, high));
  }

  // The values must fit bf16.
  template <typename Run>
  [[gnu::always_inline]] static Operand operandOf(const Run& run, int column) {
    const __m512i low = (__m512i)run.column(column), high = (__m512i)run.column(column + 1);
    return (Operand)_mm512_mask_alignr_epi8(high, 0x3333333333333333, low, low, 2);
  }

  static Floats accumulate(Floats sums, Operand weights, Operand inputs) {
    return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)inputs);
  }

 private:
  static __m512i load(const void* source) { return _mm512_loadu_si512(source); }
  static __m512i lookUp(const uint8_t* table, __m512i codes) {
    return _mm512_permutex2var_epi8(load(table), codes, load(table + 64));
  }
};

constexpr float kF8Gain = 1;
// Unpacking bytes works within 128 bits. In this order, it leaves each lane with a pair of its own columns.
constexpr int f8IndexInStep(unsigned lane, unsigned column) {
  return lane / 4 * 16 + column / 2 * 8 + lane % 4 * 2 + column % 2;
}

inline Floats widenF8(const F8* step, int column) {
  return widenOfPair<kLanes>(PairMath::decode(step, column / 2), column % 2);
}

inline Floats widenF4(Vector<uint32_t, kLanes> codes) {
  constexpr Floats kValues = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.f, -0.5, -1, -1.5, -2, -3, -4, -6};
  return _mm512_maskz_permutexvar_ps(-1, (__m512i)codes, kValues);
}

}  // namespace octavo::cpu::avx512
