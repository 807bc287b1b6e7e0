// The product of some input rows and a span of a strip's columns, for every type of weights.
#pragma once

#include "cpu/kernels/product.h"
#include "cpu/spin.h"

namespace octavo::cpu::OCTAVO_ISA {

// Decoded, a span stays in L1.
constexpr int kSpanColumns = 2 * kScaleColumns;

// Calls visit(column, panel, operand) for whole chunks, in order of depth, and fetches the next span meanwhile.
template <typename Math, Chunked Chunk, typename Visit>
[[gnu::always_inline]] inline void forEachOperand(const Chunk* chunks, int depth, Visit visit) {
  using Run = typename Chunk::Run;
  constexpr int kRuns = Chunk::kColumns / Run::kColumns;
  constexpr int kRunBytes = kStripPanels * sizeof(Chunk) / kRuns;
  for (int first = 0; first < depth; first += Chunk::kColumns, chunks += kStripPanels) {
    const char* ahead = reinterpret_cast<const char*>(chunks + stripLength<Chunk>(kSpanColumns));
    OCTAVO_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      OCTAVO_UNROLL
      for (int line = 0; line < kRunBytes; line += kCacheLine) __builtin_prefetch(ahead + run * kRunBytes + line, 0, 2);
      const Run runs[kStripPanels] = {chunks[0].run(run), chunks[1].run(run), chunks[2].run(run), chunks[3].run(run)};
      OCTAVO_UNROLL
      for (int column = 0; column < Run::kColumns; column += Math::kDepth) {
        OCTAVO_UNROLL
        for (int panel = 0; panel < kStripPanels; ++panel) {
          visit(first + run * Run::kColumns + column, panel, Math::operandOf(runs[panel], column));
        }
      }
    }
  }
}

// `decoded` has room for the last chunk in full. Chunks always fetch the next span, and other weights if asked to.
template <typename Math, Chunked Chunk>
void decodeSpan(const Chunk* __restrict chunks, int depth, typename Math::Input* __restrict decoded, bool) {
  constexpr int kParts = kStepDepth / Math::kDepth;
  auto* operands = reinterpret_cast<typename Math::Operand*>(decoded);
  forEachOperand<Math>(chunks, depth, [=](unsigned column, int panel, typename Math::Operand weights) {
    operands[(column / kStepDepth * kStripPanels + panel) * kParts + column % kStepDepth / Math::kDepth] = weights;
  });
}

template <typename Math, typename Stored>
  requires(!Chunked<Stored>)
void decodeSpan(const Stored* weights, int depth, typename Math::Input* decoded, bool fetches) {
  constexpr int kParts = kStepDepth / Math::kDepth;
  for (unsigned step = 0; step < unsigned(depth) * kStripRows; step += kStepElements) {
    if (fetches) __builtin_prefetch(weights + step + stripLength<Stored>(kSpanColumns), 0, 2);
    typename Math::Operand parts[kParts];
    for (int part = 0; part < kParts; ++part) parts[part] = Math::decode(weights + step, part);
    auto* operands = reinterpret_cast<typename Math::Operand*>(decoded + step);
    for (int part = 0; part < kParts; ++part) operands[part] = parts[part];
  }
}

template <typename Math, typename Stored>
void multiplySteps(Product product, const Stored* span) {
  const void* panels[kStripPanels];
  for (int panel = 0; panel < kStripPanels; ++panel) panels[panel] = span + panel * kStepElements;
  product.panels = panels;
  multiply<Math, Stored>(product);
}

// For one row. Its sums are those of `multiply`, to the bit.
template <typename Math, Chunked Chunk>
void multiplyChunks(const Product& product, const Chunk* chunks) {
  const auto* input = static_cast<const typename Math::Input*>(product.input);
  Floats sums[kStripPanels] = {};
  forEachOperand<Math>(chunks, product.depth, [&](int column, int panel, typename Math::Operand weights) {
    sums[panel] = Math::accumulate(sums[panel], weights, Math::broadcast(input + column));
  });
  for (int panel = 0; panel < kStripPanels; ++panel) {
    float* target = product.sums + panel * kLanes;
    store(target, multiplyAdd(sums[panel], product.scales[panel], product.adds ? load(target) : Floats{}));
  }
}

// Few rows decode their weights in registers. More rows share one decoding.
template <typename Math, typename Stored>
void multiplySpan(Math, const Product& product, const Stored* span, typename Math::Input* decoded) {
  if constexpr (Chunked<Stored>) {
    if (product.rows == 1 && product.depth % Stored::kColumns == 0) return multiplyChunks<Math>(product, span);
  } else if (std::is_same_v<Stored, typename Math::Input> || product.rows <= kTileRows) {
    return multiplySteps<Math>(product, span);
  }
  decodeSpan<Math>(span, product.depth, decoded, false);
  multiplySteps<Math>(product, decoded);
}

}  // namespace octavo::cpu::OCTAVO_ISA
