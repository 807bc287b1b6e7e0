// What happens to a linear's sums on their way out.
#pragma once

#include "core/ops/linear.h"
#include "cpu/kernels/layout.h"
#include "cpu/kernels/rows.h"
#include "cpu/spin.h"

namespace octavo::cpu::OCTAVO_ISA {

inline Floats timesSigmoid(Floats x, Floats argument) { return x / (1.f + exponential(-argument)); }

inline Floats exactGelu(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] *= 0.5f * std::erfc(x[lane] * static_cast<float>(-M_SQRT1_2));
  return x;
}

[[gnu::always_inline]] inline Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::none:
      break;
    case Activation::silu:
      return timesSigmoid(x, x);
    case Activation::geluTanh:
      return timesSigmoid(x, static_cast<float>(M_2_SQRTPI * M_SQRT2) * (x + 0.044715f * x * x * x));
    case Activation::gelu:
      return exactGelu(x);
    case Activation::relu:
      return larger(x, Floats{});
  }
  return x;
}

// Reads a vector's worth of the runs of kRowGroup values that alternate with other runs.
inline Floats loadAlternateRuns(const float* source) {
  if constexpr (kLanes > kRowGroup) return kLaneIndex < kRowGroup ? load(source) : load(source + kRowGroup);
  return load(source);
}

// Turns the sums of a strip into outputs.
template <typename Output>
void finishStrip(const LinearOp& op, int strip, int firstRow, int rows, const float* sums) {
  const int weightRows = std::min(kStripRows, op.weight.rows - strip * kStripRows);
  alignas(Floats) float bias[kStripRows] = {};
  if (op.bias) std::copy_n(op.bias.row<float>(0) + strip * kStripRows, weightRows, bias);
  const bool gated = op.gated;
  const Activation activation = op.activation;
  const float gain = op.gain;
  const Tensor residual = op.residual, output = op.output;
  const int width = gated ? weightRows / 2 : weightRows;
  const int firstColumn = strip * (gated ? kStripRows / 2 : kStripRows);
  for (int row = firstRow; row < firstRow + rows; ++row, sums += kStripRows) {
    for (int i = 0; i < width; i += kLanes) {
      const int gate = i + i / kRowGroup * kRowGroup, up = gate + kRowGroup;
      const auto biased = [&](int at) { return loadAlternateRuns(sums + at) + loadAlternateRuns(bias + at); };
      Floats values = activate(activation, gated ? biased(gate) : load(sums + i) + load(bias + i)) * gain;
      if (gated) values *= biased(up);
      if (residual) values += loadSome(residual.row<Output>(row) + firstColumn + i, width - i);
      storeSome(output.row<Output>(row) + firstColumn + i, values, width - i);
    }
  }
}

// Outputs and residuals were last touched by other cores, and scales a whole step ago. A task with few rows is short
// enough for those misses to show, so it starts them first.
[[gnu::always_inline]] inline void prefetchEpilogue(const LinearOp& op, int strip, int firstRow, int rows) {
  const int width = op.gated ? kStripRows / 2 : kStripRows;
  const size_t bytes = width * bytesOf(op.output.dtype);
  for (int row = firstRow; row < firstRow + rows; ++row) {
    for (size_t line = 0; line < bytes; line += kCacheLine) {
      __builtin_prefetch(addressOf(op.output, row, strip * width) + line, 1);
      if (op.residual) __builtin_prefetch(addressOf(op.residual, row, strip * width) + line);
    }
  }
  if (op.scales.granularity != WeightScales::row) return;
  for (int panel = 0; panel < kStripPanels; ++panel) {
    __builtin_prefetch(op.scales.values.row<float>(0) + (strip + 1) * kStripRows + panel * kLanes);
  }
}

}  // namespace octavo::cpu::OCTAVO_ISA
