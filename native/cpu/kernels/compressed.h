// Weights of fewer than 8 bits. Where other types have steps, a panel of these has chunks: one vector that says how to
// read the rest, then vectors of codes. Each lane of a vector holds 32 bits of its own row.
//
// `pack` takes 8 columns of one lane. A chunk is read in runs of columns, and
// `run(i).column(j)` gives values divided by kF8Gain. They are exact, and fit bf16.
#pragma once

#include "core/ops/linear.h"
#include "cpu/kernels/convert.h"

namespace octavo::cpu::OCTAVO_ISA {

constexpr int kNibblesInWord = 8;

// Four groups of columns, each with a scale.
struct Fp4Chunk {
  static constexpr int kColumns = kStepDepth * kFp4GroupColumns;

  F8 scales[kStepDepth * kLanes];
  Words codes[kColumns / kNibblesInWord];

  void pack(int lane, int column, const PackOp& op, int sourceRow, int sourceColumn) {
    scales[f8IndexInStep(lane, column / kFp4GroupColumns)] = F8{op.fp4Scale(sourceRow, sourceColumn)};
    codes[column / kNibblesInWord][lane] = op.fp4Codes(sourceRow, sourceColumn);
  }

  struct Run {
    static constexpr int kColumns = kFp4GroupColumns;
    const Words* codes;
    Floats scale;

    [[gnu::always_inline]] Floats column(int index) const {
      return widenF4(codes[index / kNibblesInWord] >> index % kNibblesInWord * 4) * scale;
    }
  };

  [[gnu::always_inline]] Run run(int index) const {
    return {codes + index * Run::kColumns / kNibblesInWord, widenF8(scales, index)};
  }
};

// Of every four columns, two have their bit set in `kept`, and a code.
struct SparseChunk {
  static constexpr int kColumns = 32;

  Words kept;
  F8 codes[kColumns / 8][kStepDepth * kLanes];

  void pack(int lane, int column, const PackOp& op, int sourceRow, int sourceColumn) {
    uint32_t bits = 0;
    for (int half = 0; half < 2; ++half) {
      const SparseQuad quad = op.sparseQuad(sourceRow, sourceColumn + 4 * half);
      for (int i = 0; i < 2; ++i) {
        codes[column / 8][f8IndexInStep(lane, 2 * half + i)] = F8{quad.codes[i]};
        bits |= 1 << (4 * half + quad.places[i]);
      }
    }
    kept[lane] = (kept[lane] & ~(0xffu << column)) | bits << column;
  }

  struct Run {
    static constexpr int kColumns = 8;
    Words kept;
    Floats values[kStepDepth];

    [[gnu::always_inline]] Floats column(int index) const {
      const int place = index % 4;
      const Floats first = values[index / 4 * 2], second = values[index / 4 * 2 + 1];
      const auto has = [&](int other) { return (kept & 1u << (index - place + other)) != 0; };
      const Floats value = place == 0   ? first
                           : place == 1 ? (has(0) ? second : first)
                           : place == 2 ? (has(3) ? first : second)
                                        : second;
      return has(place) ? value : Floats{};
    }
  };

  [[gnu::always_inline]] Run run(int index) const {
    const F8* step = codes[index];
    return {kept >> index * Run::kColumns, {widenF8(step, 0), widenF8(step, 1), widenF8(step, 2), widenF8(step, 3)}};
  }
};

template <typename T>
concept Chunked = requires { T::kColumns; };

constexpr bool isChunked(DType dtype) { return dtype == DType::fp4 || dtype == DType::sparseF8; }

// Calls `body` with a value of the chunk that such a type has.
template <typename Body>
auto withChunk(DType dtype, Body body) {
  return dtype == DType::fp4 ? body(Fp4Chunk{}) : body(SparseChunk{});
}

}  // namespace octavo::cpu::OCTAVO_ISA
