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

}  // namespace octavo::cpu::avx2
