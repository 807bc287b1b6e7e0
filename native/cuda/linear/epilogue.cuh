// What happens to a linear's sums on their way out, for every GEMM kernel.
#pragma once

#include "cuda/matrix_layout.cuh"
#include "cuda/numeric.cuh"

namespace octavo::cuda {

template <int N>
__device__ void activate(Activation activation, Run<float, N>& values) {
  const auto each = [&](auto function) {
#pragma unroll
    for (int i = 0; i < N; i++) values[i] = function(values[i]);
  };
  const auto timesSigmoid = [](float x, float of) { return __fdividef(x, 1 + __expf(-of)); };
  if (activation == Activation::silu) {
    each([&](float x) { return timesSigmoid(x, x); });
  } else if (activation == Activation::geluTanh) {
    each([&](float x) { return timesSigmoid(x, 1.5957691216f * (x + 0.044715f * x * x * x)); });
  } else if (activation == Activation::gelu) {
    each([](float x) { return 0.5f * x * (1 + erff(0.7071067812f * x)); });
  } else if (activation == Activation::relu) {
    each([](float x) { return x < 0 ? 0 : x; });
  }
}

// A thread finishes two runs of N weight rows, kRowGroup apart in one tile, so a gate meets its up row.
template <int N>
struct Epilogue {
  using Halves = Run<float, N>[2];
  struct Residual {
    Run<bf16, N> halves[2];
  };

  int channel;
  Halves scales, biases;

  __device__ Epilogue(const LinearOp& op, int firstChannel) : channel(firstChannel) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      for (int i = 0; i < N; i++) scales[half][i] = 1, biases[half][i] = 0;
      if (channel >= op.weight.rows) continue;
      const int first = channel + half * kRowGroup;
      if (op.scales.granularity == WeightScales::row) scales[half] = loadRun<N>(op.scales.values.row<float>(0) + first);
      if (op.bias) biases[half] = loadRun<N>(op.bias.row<float>(0) + first);
    }
  }

  __device__ int column(const LinearOp& op) const {
    return op.gated ? channel / kTileRows * kRowGroup + channel % kRowGroup : channel;
  }

  // Apart from `store`, so that a kernel can ask early.
  __device__ Residual loadResidual(const LinearOp& op, int row) const {
    Residual residual{};
    if (op.residual && channel < op.weight.rows) {
      const bf16* source = op.residual.row<bf16>(row) + column(op);
      residual.halves[0] = loadRun<N>(source);
      if (!op.gated) residual.halves[1] = loadRun<N>(source + kRowGroup);
    }
    return residual;
  }

  // `outputFactor` is 1 / op.outputScale.
  __device__ void store(const LinearOp& op, int row, Halves& sums, float rowScale, const Residual& residual,
                        float outputFactor) const {
    if (channel >= op.weight.rows) return;
#pragma unroll
    for (int i = 0; i < 2 * N; i++) {
      float& sum = sums[i / N][i % N];
      sum = fmaf(sum * rowScale, scales[i / N][i % N], biases[i / N][i % N]);
    }
    const auto storeHalf = [&](int half) {
#pragma unroll
      for (int i = 0; i < N; i++) {
        sums[half][i] = fmaf(op.gain, sums[half][i], static_cast<float>(residual.halves[half][i])) * outputFactor;
      }
      storeRun(op.output, row, column(op) + half * kRowGroup, sums[half]);
    };
    activate(op.activation, sums[0]);
    if (op.gated) {
#pragma unroll
      for (int i = 0; i < N; i++) sums[0][i] *= sums[1][i];
    } else {
      activate(op.activation, sums[1]);
      storeHalf(1);
    }
    storeHalf(0);
  }
};

}  // namespace octavo::cuda
