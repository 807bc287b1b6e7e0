// Between floats and the stored types. Everything rounds to nearest even, and f8 saturates.
#pragma once

#include <type_traits>

#include "cpu/kernels/vector.h"

namespace octavo::cpu::OCTAVO_ISA {

using Halves = Vector<uint16_t, kLanes>;

template <typename T>
constexpr DType kDTypeOf = std::is_same_v<T, Bf16>  ? DType::bf16
                           : std::is_same_v<T, F16> ? DType::f16
                           : std::is_same_v<T, F8>  ? DType::f8
                                                    : DType::f32;

// Calls `body` with a value of the type that `dtype` names.
template <typename Body>
[[gnu::always_inline]] inline auto withType(DType dtype, Body body) {
  if (dtype == DType::bf16) return body(Bf16{});
  if (dtype == DType::f8 || dtype == DType::groupedF8) return body(F8{});
  if (dtype == DType::f16) return body(F16{});
  return body(float{});
}

inline Floats load(const F16* source) { return widenHalves(loadUnaligned<Halves>(source)); }
inline Floats load(const Bf16* source) {
  return (Floats)(__builtin_convertvector(loadUnaligned<Halves>(source), Words) << 16);
}

inline Floats load(const F8* source) {
  const Halves codes = __builtin_convertvector(loadUnaligned<Vector<uint8_t, kLanes>>(source), Halves);
  // In an f16's places, the bits of an f8 are its value / 256.
  const Halves halves = (codes & 0x80) << 8 | (codes & 0x7f) << 7;
  return widenHalves((codes & 0x7f) == 0x7f ? ~Halves{} : halves) * 256;
}

inline Words roundOffBits(Words bits, int count) {
  return (bits + ((1u << (count - 1)) - 1) + (bits >> count & 1)) >> count;
}

// Magnitudes stop at `largest`, and NaN becomes all ones.
template <int Bits, int MantissaBits, int Bias>
Words encodeSmallFloat(Floats values, float largest) {
  constexpr int kDropped = 23 - MantissaBits;
  constexpr float kSmallestNormal = 2.f / (1 << Bias);
  constexpr float kRounder = kSmallestNormal * (1 << kDropped);  // Its last bit is worth one subnormal step.
  const Floats magnitude = smaller(splat(largest), absolute(values));
  const Words subnormal = (Words)(magnitude + kRounder) - (Words)splat(kRounder);
  const Words normal = roundOffBits((Words)magnitude, kDropped) - ((127 - Bias) << MantissaBits);
  const Words nan = (Words)(values != values) >> (33 - Bits);
  return (magnitude < kSmallestNormal ? subnormal : normal) | nan | (Words)values >> 31 << (Bits - 1);
}

template <typename Element>
void storeLowBits(void* target, Words codes) {
  const auto narrow = __builtin_convertvector(codes, Vector<Element, kLanes>);
  std::memcpy(target, &narrow, sizeof narrow);
}

inline void store(F8* target, Floats values) {
  storeLowBits<uint8_t>(target, encodeSmallFloat<8, 3, 7>(values, kFp8Max));
}
inline void store(F16* target, Floats values) {
  storeLowBits<uint16_t>(target, encodeSmallFloat<16, 10, 15>(values, 0x1p16f));  // 2^16 is infinity's code.
}
inline void store(Bf16* target, Floats values) {
  storeLowBits<uint16_t>(target, values != values ? Words{} + 0x7fff : roundOffBits((Words)values, 16));
}

// These touch at most `count` values, which may be more than a vector holds. Missing lanes read as zero.
template <typename T>
[[gnu::always_inline]] inline Floats loadSome(const T* source, int count) {
  if (count >= kLanes) [[likely]] {
    return load(source);
  }
  T padded[kLanes] = {};
  std::memcpy(padded, source, count * sizeof(T));
  return load(padded);
}

template <typename T>
[[gnu::always_inline]] inline void storeSome(T* target, Floats values, int count) {
  if (count >= kLanes) [[likely]] {
    return store(target, values);
  }
  T padded[kLanes];
  store(padded, values);
  std::memcpy(target, padded, count * sizeof(T));
}

}  // namespace octavo::cpu::OCTAVO_ISA
