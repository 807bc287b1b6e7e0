// A span's product on AMX. As in product.h, a row's result does not depend on the other rows.
//
// The lines of a weight tile must lie evenly apart, so it takes one pair of columns from each of 16 steps. A run of 64
// columns is then two tiles, its steps' first pairs and their second pairs, and the inputs are put in that order.
#pragma once

#include "cpu/isa/amx.h"
#include "cpu/kernels/span.h"

namespace octavo::cpu::OCTAVO_ISA {

struct AmxMath : PairMath {
  static constexpr int kColumns = amx::kRows * kStepDepth;

  // The row has room for whole runs.
  static void arrange(Bf16* row, int columns) {
    std::fill(row + columns, row + roundUp(columns, kColumns), Bf16{});
    for (Bf16* run = row; run < row + columns; run += kColumns) {
      const auto low = loadUnaligned<__m512i>(run), high = loadUnaligned<__m512i>(run + kColumns / 2);
      _mm512_storeu_si512(run, _mm512_permutex2var_epi32(low, (__m512i)(2 * kLaneIndex), high));
      _mm512_storeu_si512(run + kColumns / 2, _mm512_permutex2var_epi32(low, (__m512i)(2 * kLaneIndex + 1), high));
    }
  }
};

// Two panels by one or two tiles of rows. Tiles 0 to 3 hold the sums, 4 and 5 the inputs, and 6 and 7 the weights.
template <bool TwoTiles>
void multiplyPanelPair(const Product& product, const Bf16* span, int firstRow, int firstPanel, const char*& ahead,
                       int linesPerTile) {
  constexpr size_t kStepBytes = kStripStepElements * sizeof(Bf16);
  const size_t inputStride = product.inputStride;
  const Bf16* input = static_cast<const Bf16*>(product.input) + firstRow * inputStride;
  amx::zero<0>(), amx::zero<1>();
  if (TwoTiles) amx::zero<2>(), amx::zero<3>();
  for (int column = 0; column < roundUp(product.depth, AmxMath::kColumns); column += AmxMath::kColumns / 2) {
    const int inRun = column % AmxMath::kColumns;
    const Bf16* weights = span + (column - inRun) * kStripRows + firstPanel * kStepElements + inRun;
    amx::load<4>(input + column, inputStride * sizeof(Bf16));
    amx::load<6>(weights, kStepBytes), amx::multiplyAdd<0, 4, 6>();
    amx::load<7>(weights + kStepElements, kStepBytes), amx::multiplyAdd<1, 4, 7>();
    if (TwoTiles) {
      amx::load<5>(input + amx::kRows * inputStride + column, inputStride * sizeof(Bf16));
      amx::multiplyAdd<2, 5, 6>(), amx::multiplyAdd<3, 5, 7>();
    }
    for (int line = 0; line < linesPerTile; ++line, ahead += kCacheLine) __builtin_prefetch(ahead, 0, 2);
  }
  Floats sums[2 * amx::kRows][2];
  amx::store<0>(&sums[0][0], sizeof sums[0]), amx::store<1>(&sums[0][1], sizeof sums[0]);
  if (TwoTiles)
    amx::store<2>(&sums[amx::kRows][0], sizeof sums[0]), amx::store<3>(&sums[amx::kRows][1], sizeof sums[0]);
  const Floats scales[2] = {product.scales[firstPanel], product.scales[firstPanel + 1]};
  const int rows = std::min(2 * amx::kRows, product.rows - firstRow), sumStride = product.sumStride;
  const bool adds = product.adds;
  float* target = product.sums + firstRow * sumStride + firstPanel * kLanes;
  for (int row = 0; row < rows; ++row, target += sumStride) {
    OCTAVO_UNROLL
    for (int panel = 0; panel < 2; ++panel) {
      const Floats old = adds ? load(target + panel * kLanes) : Floats{};
      store(target + panel * kLanes, multiplyAdd(sums[row][panel], scales[panel], old));
    }
  }
}

// `span` is a strip's columns in bf16, with zeros up to a whole run. The input has room for whole tiles of rows.
inline void multiplyTiles(const Product& product, const Bf16* span, const void* next, int nextBytes) {
  const int passes = kStripPanels / 2 * ceilDivide(product.rows, 2 * amx::kRows);
  const int linesPerTile =
      ceilDivide<int>(nextBytes / kCacheLine, passes * ceilDivide(product.depth, AmxMath::kColumns / 2));
  const char* ahead = static_cast<const char*>(next);
  for (int row = 0; row < product.rows; row += 2 * amx::kRows) {
    const auto multiplyPair = product.rows - row > amx::kRows ? multiplyPanelPair<true> : multiplyPanelPair<false>;
    for (int panel = 0; panel < kStripPanels; panel += 2) multiplyPair(product, span, row, panel, ahead, linesPerTile);
  }
}

template <typename Stored>
void multiplySpan(AmxMath, const Product& product, const Stored* span, Bf16* decoded) {
  if (!product.adds) amx::configure(std::min(product.rows, amx::kRows));
  const int depth = product.depth, wholeRuns = roundUp(depth, AmxMath::kColumns);
  if constexpr (std::is_same_v<Stored, Bf16>) {
    if (depth == wholeRuns) return multiplyTiles(product, span, *product.ahead, product.aheadBytes);
  }
  const char* ahead = static_cast<const char*>(*product.ahead);
  int fetched = product.aheadBytes;
  if constexpr (Chunked<Stored>) {
    decodeSpan<PairMath>(span, depth, decoded);
  } else {
    // With few rows, decoding takes as long as the product, so it does half of the fetching.
    fetched = product.rows <= 2 * amx::kRows ? depth * kStripRows / 2 : 0;
    decodeSpan<PairMath>(span, depth, decoded, fetched > 0 ? ahead : nullptr);
  }
  std::fill(decoded + depth * kStripRows, decoded + wholeRuns * kStripRows, Bf16{});
  multiplyTiles(product, decoded, ahead + fetched, product.aheadBytes - fetched);
}

}  // namespace octavo::cpu::OCTAVO_ISA
