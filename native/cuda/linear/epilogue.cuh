// What happens to a linear's sums on their way out, for every GEMM kernel.
#pragma once

#include "core/ops/linear.h"
#include "cuda/matrix_layout.cuh"
#include "cuda/numeric.cuh"

namespace octavo::cuda {

// A thread finishes two weight rows, kRowGroup apart in one tile, so a gate meets its up row.
//
// It works on N tokens at once, as sums[token / 2][2 · half + token % 2], which is how tensor cores leave them.
// Each option is a straight pass of its own: the few warps of a GEMM cannot hide a branch for every value.
class Epilogue {
 public:
  __device__ Epilogue(const LinearOp& op, int weightRow) : weightRow_(weightRow) {
    if (weightRow >= op.weight.rows) return;
    const auto pairOf = [&](const Tensor& vector) {
      return float2{vector.row<float>(0)[weightRow], vector.row<float>(0)[weightRow + kRowGroup]};
    };
    if (op.scales.granularity == WeightScales::row) scales_ = pairOf(op.scales.values);
    if (op.bias) biases_ = pairOf(op.bias);
  }

  // Everything before the gain. When gated, only the first half of each run is left meaningful.
  template <int kRuns, int kRunLength>
  __device__ void apply(const LinearOp& op, bool gated, float (&sums)[kRuns][kRunLength], float scale) const {
    apply(op.activation, gated, sums, scale);
  }

  template <int kRuns, int kRunLength>
  __device__ void apply(Activation activation, bool gated, float (&sums)[kRuns][kRunLength], float scale) const {
    constexpr int kTokensPerRun = kRunLength / 2;
    const auto eachToken = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kRuns * kTokensPerRun; i++) {
        visit(sums[i / kTokensPerRun][i % kTokensPerRun], sums[i / kTokensPerRun][i % kTokensPerRun + kTokensPerRun]);
      }
    };
    const float2 scales{scales_.x * scale, scales_.y * scale};
    eachToken(
        [&](float& low, float& high) { low = fmaf(low, scales.x, biases_.x), high = fmaf(high, scales.y, biases_.y); });
    const auto activate = [&](auto function) {
      if (gated) {
        eachToken([&](float& gate, float up) { gate = function(gate) * up; });
      } else {
        eachToken([&](float& low, float& high) { low = function(low), high = function(high); });
      }
    };
    if (activation == Activation::none) {
      activate([](float x) { return x; });
    } else if (activation == Activation::silu) {
      activate([](float x) { return timesSigmoid(x, x); });
    } else if (activation == Activation::geluTanh) {
      activate([](float x) { return timesSigmoid(x, x * (1.5957691216f + 0.0713548163f * x * x)); });
    } else if (activation == Activation::gelu) {
      activate([](float x) { return fmaxf(x, 0) - fabsf(x) * normalTail(fabsf(x)); });
    } else {
      activate([](float x) { return x < 0 ? 0 : x; });
    }
  }

  // Apart from `store`, so that a kernel can ask early.
  __device__ Run<bf16, 2> loadResidual(const LinearOp& op, int token) const {
    Run<bf16, 2> residual{};
    if (op.residual && weightRow_ < op.weight.rows) {
      const bf16* source = op.residual.row<bf16>(token) + column(op);
      residual[0] = source[0], residual[1] = source[op.gated ? 0 : kRowGroup];
    }
    return residual;
  }

  // One token's values, straight to memory. `outputFactor` is 1 / op.outputScale.
  __device__ void store(const LinearOp& op, int token, float low, float high, Run<bf16, 2> residual,
                        float outputFactor) const {
    if (weightRow_ >= op.weight.rows) return;
    const auto finished = [&](float value, int half) {
      return Run<float, 1>{fmaf(op.gain, value, static_cast<float>(residual[half])) * outputFactor};
    };
    storeRun(op.output, token, column(op), finished(low, 0));
    if (!op.gated) storeRun(op.output, token, column(op) + kRowGroup, finished(high, 1));
  }

  __device__ int column(const LinearOp& op) const {
    return op.gated ? weightRow_ / kTileRows * kRowGroup + weightRow_ % kRowGroup : weightRow_;
  }

 private:
  // By tanh, which takes the slow special-function unit one turn, where an exponential and a quotient take two.
  __device__ static float timesSigmoid(float x, float of) {
    float tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(0.5f * of));
    return fmaf(0.5f * x, tanh, 0.5f * x);
  }

  // Abramowitz and Stegun 26.2.17: within 1e-7, at a third of erff's instructions.
  __device__ static float normalTail(float x) {
    const float t = fastReciprocal(1 + 0.2316419f * x);
    const float series =
        t * (0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    return 0.3989422804f * series * fastExp2(-0.5f * kLog2E * x * x);
  }

  int weightRow_;
  float2 scales_{1, 1}, biases_{0, 0};
};

}  // namespace octavo::cuda
