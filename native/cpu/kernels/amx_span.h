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

constexpr size_t kDecodedStepBytes = kStripStepElements * sizeof(Bf16);

// Asks for memory a few lines at a time.
struct Fetcher {
  const char* next;
  int lines;

  void operator()() {
    for (int line = 0; line < lines; ++line, next += kCacheLine) __builtin_prefetch(next, 0, 2);
  }
};

// Whole runs in bf16: the weights themselves, or `decoded`.
template <typename Stored>
const Bf16* runsOf(const Stored* weights, int depth, Bf16* decoded, bool fetches) {
  const int wholeRuns = roundUp(depth, AmxMath::kColumns);
  if constexpr (std::is_same_v<Stored, Bf16>) {
    if (depth == wholeRuns) return weights;
  }
  decodeSpan<PairMath>(weights, depth, decoded, fetches);
  std::fill(decoded + depth * kStripRows, decoded + wholeRuns * kStripRows, Bf16{});
  return decoded;
}

// Tiles 0 to 3 hold the sums of `Panels` panels, for one tile of rows after another.
template <int Panels>
void addSums(const Product& product, int firstRow, int firstPanel) {
  Floats sums[4 / Panels * amx::kRows][Panels];
  const auto place = [&](int tile) { return &sums[tile / Panels * amx::kRows][tile % Panels]; };
  amx::store<0>(place(0), sizeof sums[0]), amx::store<1>(place(1), sizeof sums[0]);
  amx::store<2>(place(2), sizeof sums[0]), amx::store<3>(place(3), sizeof sums[0]);
  Floats scales[Panels];
  std::copy_n(product.scales + firstPanel, Panels, scales);
  const int rows = std::min<int>(std::size(sums), product.rows - firstRow), sumStride = product.sumStride;
  const bool adds = product.adds;
  float* target = product.sums + firstRow * sumStride + firstPanel * kLanes;
  for (int row = 0; row < rows; ++row, target += sumStride) {
    OCTAVO_UNROLL
    for (int panel = 0; panel < Panels; ++panel) {
      const Floats old = adds ? load(target + panel * kLanes) : Floats{};
      store(target + panel * kLanes, multiplyAdd(sums[row][panel], scales[panel], old));
    }
  }
}

// One tile of rows by the whole strip. It decodes a run at a time, which leaves L1 to the weights that stream in.
template <typename Stored>
void multiplyOneTile(const Product& product, int firstRow, const Stored* span, Bf16* decoded, Fetcher fetch) {
  const Bf16* input = static_cast<const Bf16*>(product.input) + firstRow * product.inputStride;
  amx::zero<0>(), amx::zero<1>(), amx::zero<2>(), amx::zero<3>();
  for (int column = 0; column < product.depth; column += AmxMath::kColumns) {
    const int depth = std::min(AmxMath::kColumns, product.depth - column);
    const Bf16* run = runsOf(span + stripLength<Stored>(column), depth, decoded, true);
    for (int half = 0; half < AmxMath::kColumns; half += AmxMath::kColumns / 2) {
      const auto weights = [&](int panel) { return run + panel * kStepElements + half; };
      amx::load<4>(input + column + half, product.inputStride * sizeof(Bf16));
      amx::load<6>(weights(0), kDecodedStepBytes), amx::multiplyAdd<0, 4, 6>(), fetch();
      amx::load<7>(weights(1), kDecodedStepBytes), amx::multiplyAdd<1, 4, 7>(), fetch();
      amx::load<6>(weights(2), kDecodedStepBytes), amx::multiplyAdd<2, 4, 6>(), fetch();
      amx::load<7>(weights(3), kDecodedStepBytes), amx::multiplyAdd<3, 4, 7>(), fetch();
    }
  }
  addSums<kStripPanels>(product, firstRow, 0);
}

// Two tiles of rows by two panels. The input has room for whole tiles.
inline void multiplyTwoTiles(const Product& product, int firstRow, int firstPanel, const Bf16* runs, Fetcher& fetch) {
  const size_t inputStride = product.inputStride;
  const Bf16* input = static_cast<const Bf16*>(product.input) + firstRow * inputStride;
  amx::zero<0>(), amx::zero<1>(), amx::zero<2>(), amx::zero<3>();
  for (int column = 0; column < roundUp(product.depth, AmxMath::kColumns); column += AmxMath::kColumns / 2) {
    const int half = column % AmxMath::kColumns;
    const Bf16* weights = runs + (column - half) * kStripRows + firstPanel * kStepElements + half;
    amx::load<4>(input + column, inputStride * sizeof(Bf16));
    amx::load<6>(weights, kDecodedStepBytes), amx::multiplyAdd<0, 4, 6>();
    amx::load<7>(weights + kStepElements, kDecodedStepBytes), amx::multiplyAdd<1, 4, 7>();
    amx::load<5>(input + amx::kRows * inputStride + column, inputStride * sizeof(Bf16));
    amx::multiplyAdd<2, 5, 6>(), amx::multiplyAdd<3, 5, 7>(), fetch();
  }
  addSums<2>(product, firstRow, firstPanel);
}

template <typename Stored>
void multiplySpan(AmxMath, const Product& product, const Stored* span, Bf16* decoded) {
  if (!product.adds) amx::configure(std::min(product.rows, amx::kRows));
  const int tiles = ceilDivide(product.rows, amx::kRows), halves = ceilDivide(product.depth, AmxMath::kColumns / 2);
  // Decoding fetches for itself, unless there are enough products to hide that.
  const bool decodingFetches = Chunked<Stored> || (tiles == 1 && !std::is_same_v<Stored, Bf16>);
  const int fetches = halves * (tiles == 1 ? kStripPanels : tiles / 2 * 2);
  Fetcher fetch{static_cast<const char*>(*product.ahead),
                decodingFetches ? 0 : ceilDivide<int>(product.aheadBytes / kCacheLine, fetches)};
  if (tiles == 1) return multiplyOneTile(product, 0, span, decoded, fetch);
  const Bf16* runs = runsOf(span, product.depth, decoded, decodingFetches);
  for (int tile = 0; tile + 1 < tiles; tile += 2) {
    for (int panel = 0; panel < kStripPanels; panel += 2)
      multiplyTwoTiles(product, tile * amx::kRows, panel, runs, fetch);
  }
  if (tiles % 2 == 0) return;
  Product padded = product;
  padded.depth = roundUp(product.depth, AmxMath::kColumns);
  multiplyOneTile(padded, (tiles - 1) * amx::kRows, runs, decoded, {});
}

}  // namespace octavo::cpu::OCTAVO_ISA
