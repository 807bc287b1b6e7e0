// An instruction set's header gives the kernels, in its own namespace:
//   kLanes         floats in a register
//   kAccumulators  registers that a product may keep sums in
//   multiplyAdd    a · b + c
//   widenHalves    f16 bits to floats
//   f8IndexInStep  where a step of f8 keeps each lane's columns
//   widenF8        one column of such a step, divided by kF8Gain
//   widenF4        the E2M1 code in the low four bits of each lane
//   PairMath        if it can multiply bf16 without widening it (see FloatMath in kernels/product.h)
// Everything else is written once, on the compiler's vector types.
#pragma once

#include <cstdint>
#include <cstring>

// Every loop over rows, panels or parts must unroll for its vectors to stay in registers.
#define OCTAVO_UNROLL _Pragma("GCC unroll 16")

namespace octavo::cpu {

enum class Bf16 : uint16_t {};
enum class F16 : uint16_t {};
enum class F8 : uint8_t {};

template <typename T, int Lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * Lanes)));
};
template <typename T, int Lanes>
using Vector = typename VectorOf<T, Lanes>::Type;

// A product moves along its depth in steps of this many values.
constexpr int kStepDepth = 4;

template <typename T>
[[gnu::always_inline]] inline T loadUnaligned(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

// One of the two bf16 values in each lane.
template <int Lanes>
[[gnu::always_inline]] inline Vector<float, Lanes> widenOfPair(Vector<uint32_t, Lanes> pairs, int which) {
  return (Vector<float, Lanes>)(which == 0 ? pairs << 16 : pairs & 0xffff0000);
}

}  // namespace octavo::cpu
