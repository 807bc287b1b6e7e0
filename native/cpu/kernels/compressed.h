// Weights of fewer than 8 bits. Where other types have steps, a panel of these has chunks: one vector that says how to
// read the rest, then vectors of codes. Each lane of a vector holds 32 bits of its own row.
//
// `pack` takes 8 columns of one lane, and says whether they were valid. `decode` hands over the values of a chunk a
// step at a time, divided by kF8Gain. They are exact, and fit bf16.
#pragma once

#include "core/ops/linear.h"
#include "cpu/kernels/convert.h"

namespace octavo::cpu::OCTAVO_ISA {

using DecodedStep = Floats[kStepDepth];

constexpr int kNibblesInWord = 8;

// Four groups of columns, each with a scale.
struct Fp4Chunk {
  static constexpr int kColumns = kStepDepth * kFp4GroupColumns;

  F8 scales[kStepDepth * kLanes];
  Words codes[kColumns / kNibblesInWord];

  bool pack(int lane, int column, const PackOp& op, int sourceRow, int sourceColumn) {
    scales[f8IndexInStep(lane, column / kFp4GroupColumns)] = F8{op.fp4Scale(sourceRow, sourceColumn)};
    codes[column / kNibblesInWord][lane] = op.fp4Codes(sourceRow, sourceColumn);
    return true;
  }

  template <typename Emit>
  [[gnu::always_inline]] void decode(Emit emit) const {
    constexpr int kWords = kFp4GroupColumns / kNibblesInWord;
    OCTAVO_UNROLL
    for (int group = 0; group < kStepDepth; ++group) {
      const Floats scale = widenF8(scales, group);
      for (int word = 0; word < kWords; ++word) {
        const Words nibbles = codes[group * kWords + word];
        const auto at = [&](int column) { return widenF4(nibbles >> 4 * column) * scale; };
        emit(DecodedStep{at(0), at(1), at(2), at(3)});
        emit(DecodedStep{at(4), at(5), at(6), at(7)});
      }
    }
  }
};

// Of every four columns, two have their bit set in `kept`, and a code.
struct SparseChunk {
  static constexpr int kColumns = 32;

  Words kept;
  F8 codes[kColumns / 8][kStepDepth * kLanes];

  bool pack(int lane, int column, const PackOp& op, int sourceRow, int sourceColumn) {
    bool valid = true;
    uint32_t bits = 0;
    for (int half = 0; half < 2; ++half) {
      const SparseQuad quad = op.sparseQuad(sourceRow, sourceColumn + 4 * half);
      for (int i = 0; i < 2; ++i) {
        codes[column / 8][f8IndexInStep(lane, 2 * half + i)] = F8{quad.codes[i]};
        bits |= 1 << (4 * half + quad.places[i]);
      }
      valid &= quad.valid;
    }
    kept[lane] = (kept[lane] & ~(0xffu << column)) | bits << column;
    return valid;
  }

  template <typename Emit>
  [[gnu::always_inline]] void decode(Emit emit) const {
    const Words bits = kept;
    OCTAVO_UNROLL
    for (int eighth = 0; eighth < kColumns / 8; ++eighth) {
      const F8* step = codes[eighth];
      const Floats values[] = {widenF8(step, 0), widenF8(step, 1), widenF8(step, 2), widenF8(step, 3)};
      OCTAVO_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Floats first = values[2 * half], second = values[2 * half + 1], zero = {};
        const auto has = [&](int place) { return (bits & 1u << (8 * eighth + 4 * half + place)) != 0; };
        emit(DecodedStep{has(0) ? first : zero, has(1) ? (has(0) ? second : first) : zero,
                         has(2) ? (has(3) ? first : second) : zero, has(3) ? second : zero});
      }
    }
  }
};

template <typename T>
concept Chunked = requires { T::kColumns; };

// Calls `body` with a value of the chunk that a compressed type has.
template <typename Body>
auto withChunk(DType dtype, Body body) {
  return dtype == DType::fp4 ? body(Fp4Chunk{}) : body(SparseChunk{});
}

}  // namespace octavo::cpu::OCTAVO_ISA
