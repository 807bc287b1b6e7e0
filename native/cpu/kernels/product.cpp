#include "cpu/kernels/product.h"

#include "cpu/spin.h"

namespace octavo::cpu::OCTAVO_ISA {
namespace {

template <typename Math, typename Stored, int Rows, int Panels>
void multiplyTile(const Product& product, int firstRow, int firstPanel, int fetchedLines, int linesPerStep) {
  Floats sums[Rows][Panels] = {};
  const size_t inputStride = product.inputStride;
  const auto* input = static_cast<const typename Math::Input*>(product.input) + firstRow * inputStride;
  const void* const* piece = product.panels + firstPanel;
  for (int left = product.depth, index = 0; left > 0; left -= product.pieceDepth, piece += kStripPanels, ++index) {
    const char* ahead =
        linesPerStep > 0 ? static_cast<const char*>(product.ahead[index]) + fetchedLines * kCacheLine : nullptr;
    const auto* end = input + std::min(left, product.pieceDepth);
    for (size_t step = 0; input < end; input += kStepDepth, step += product.stepStride) {
      for (int line = 0; line < linesPerStep; ++line, ahead += kCacheLine) __builtin_prefetch(ahead, 0, 2);
      OCTAVO_UNROLL
      for (int part = 0; part < kStepDepth / Math::kDepth; ++part) {
        typename Math::Operand weights[Panels];
        OCTAVO_UNROLL
        for (int panel = 0; panel < Panels; ++panel) {
          weights[panel] = Math::decode(static_cast<const Stored*>(piece[panel]) + step, part);
        }
        OCTAVO_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const auto inputs = Math::broadcast(input + row * inputStride + part * Math::kDepth);
          OCTAVO_UNROLL
          for (int panel = 0; panel < Panels; ++panel) {
            sums[row][panel] = Math::accumulate(sums[row][panel], weights[panel], inputs);
          }
        }
      }
    }
  }
  const Floats* scales = product.scales + firstPanel;
  const size_t sumStride = product.sumStride;
  const bool adds = product.adds;
  float* target = product.sums + firstRow * sumStride + firstPanel * kLanes;
  OCTAVO_UNROLL
  for (int row = 0; row < Rows; ++row, target += sumStride) {
    OCTAVO_UNROLL
    for (int panel = 0; panel < Panels; ++panel) {
      const Floats old = adds ? load(target + panel * kLanes) : Floats{};
      store(target + panel * kLanes, multiplyAdd(sums[row][panel], scales[panel], old));
    }
  }
}

template <typename Math, typename Stored, int Rows = kTileRows>
void multiplyRows(const Product& product, int firstRow, int rows, int fetchedLines, int linesPerStep) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiplyRows<Math, Stored, Rows - 1>(product, firstRow, rows, fetchedLines, linesPerStep);
  }
  constexpr int kPanels = Rows * kStripPanels <= kAccumulators ? kStripPanels : kStripPanels / 2;
  for (int panel = 0; panel < kStripPanels; panel += kPanels) {
    multiplyTile<Math, Stored, Rows, kPanels>(product, firstRow, panel, fetchedLines, panel == 0 ? linesPerStep : 0);
  }
}

}  // namespace

template <typename Math, typename Stored>
void multiply(const Product& product) {
  const int steps = product.pieceDepth / kStepDepth, lines = product.aheadBytes / kCacheLine;
  for (int row = 0, fetched = 0, tiles = ceilDivide(product.rows, kTileRows); tiles > 0; --tiles) {
    const int rows = (product.rows - row) / tiles;
    const int linesPerStep = fetched < lines ? ceilDivide(lines - fetched, tiles * steps) : 0;
    multiplyRows<Math, Stored>(product, row, rows, fetched, linesPerStep);
    row += rows;
    fetched += linesPerStep * steps;
  }
}

template void multiply<FloatMath, float>(const Product&);
template void multiply<FloatMath, F16>(const Product&);
template void multiply<FloatMath, Bf16>(const Product&);
template void multiply<FloatMath, F8>(const Product&);
#ifdef OCTAVO_PAIR_MATH
template void multiply<PairMath, Bf16>(const Product&);
template void multiply<PairMath, F8>(const Product&);
#endif

}  // namespace octavo::cpu::OCTAVO_ISA
