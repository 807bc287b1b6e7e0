// The one inner loop of linears and attention: input rows times a strip of panels.
//
// Every sum starts at zero and takes its terms in order of depth, in a lane of its own. So a row's result does not
// depend on which rows share its tile, nor on whether its weights were decoded ahead of time.
#pragma once

#include "cpu/kernels/layout.h"

namespace octavo::cpu::OCTAVO_ISA {

// How many input rows share each load of the weights.
constexpr int kTileRows = 6;

struct FloatMath {
  using Input = float;
  using Operand = Floats;
  // Columns in one operand. A step has kStepDepth / kDepth parts.
  static constexpr int kDepth = 1;

  static Floats broadcast(const float* input) { return splat(*input); }

  static Floats decode(const float* step, int part) { return load(step + part * kLanes); }
  static Floats decode(const F16* step, int part) { return load(step + part * kLanes); }
  static Floats decode(const F8* step, int part) { return widenF8(step, part); }
  static Floats decode(const Bf16* step, int part) {
    return widenOfPair<kLanes>(loadUnaligned<Words>(step + part / 2 * 2 * kLanes), part % 2);
  }

  template <typename Run>
  [[gnu::always_inline]] static Floats operandOf(const Run& run, int column) {
    return run.column(column);
  }

  static Floats accumulate(Floats sums, Floats weights, Floats inputs) { return multiplyAdd(weights, inputs, sums); }
};

// What decoded values must be multiplied by.
template <typename Stored>
constexpr float kDecodeGain = std::is_same_v<Stored, F8> || Chunked<Stored> ? kF8Gain : 1;

// Calls body(math, stored) with the arithmetic that suits two types. f32 activations are never rounded.
template <typename Body>
auto withMath([[maybe_unused]] DType activations, DType stored, Body body) {
#ifdef OCTAVO_PAIR_MATH
  if (activations == DType::bf16 && stored == DType::bf16) return body(PairMath{}, Bf16{});
  if (activations == DType::bf16 && isQuantized(stored)) return body(PairMath{}, F8{});
#endif
  return withType(stored, [&](auto element) { return body(FloatMath{}, element); });
}

struct Product {
  // The depth comes in pieces, of which only the last may be short. Each has kStripPanels addresses here.
  const void* const* panels;
  int pieceDepth;
  int depth;       // A multiple of kStepDepth.
  int stepStride;  // Elements from one step of a panel to the next.

  const void* input;
  size_t inputStride;
  int rows;

  // sums[row][panel] = scales[panel] · product, plus the old sums if `adds`.
  const Floats* scales;
  float* sums;
  int sumStride;
  bool adds;

  // Memory that the caller needs next, to be fetched while the product runs: this many bytes for each piece.
  const void* const* ahead;
  int aheadBytes;
};

template <typename Math, typename Stored>
void multiply(const Product& product);

}  // namespace octavo::cpu::OCTAVO_ISA
