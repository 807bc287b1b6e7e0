// The streaming softmax of 16 query rows, in the registers of a warp and in the layout of its tensor-core sums.
#pragma once

#include "core/ops/attention.h"
#include "cuda/reduce.cuh"

namespace octavo::cuda {

constexpr int kQueryTileRows = 16;
// Stands in for the largest score until one is seen. It is finite, so that no difference is NaN.
constexpr float kNoScore = -1e30f;

// A lane holds two rows, and `half` picks one. kWidened: keys and values are shrunk, as widenPair leaves them.
template <int kHeadSize, int kKeys, bool kWidened>
class Softmax {
 public:
  float scores[kKeys / 8][4];
  float sums[kHeadSize / 8][4] = {};

  // Leaves one row only the keys from `first` to `last`, counted from the start of these keys.
  __device__ void mask(int half, int first, int last) {
    first -= threadIdx.x % 4 * 2, last -= threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < kKeys / 4; i++) {
      const int key = i / 2 * 8 + i % 2;
      if (key < first || key > last) scores[i / 2][2 * half + i % 2] = -INFINITY;
    }
  }

  // For sums that are kept elsewhere: what one row's must be multiplied by, and what `finish` would return.
  __device__ float2 total(int half) const {
    static_assert(!kWidened);
    const float total = reduceLanes<4>(totals_[half], Sum{});
    return total == 0 ? float2{0, kNoScore} : float2{fastReciprocal(total), largest_[half] + __log2f(total)};
  }

  // Turns scores into weights, and returns what each row's earlier sums must be rescaled by.
  __device__ float2 exponentiate(float scale) {
    const float factor = scale * (kLog2E * (kWidened ? kWidenedShrink / kPartnerBoost : 1));
    return {exponentiate(0, factor), exponentiate(1, factor)};
  }

  __device__ void rescale(float2 decay) {
#pragma unroll
    for (int i = 0; i < kHeadSize / 2; i++) sums[i / 4][i % 4] *= i % 4 < 2 ? decay.x : decay.y;
  }

  // Multiplies the lane's part of one row's mean by factorsOf(dimension), a pair at a time.
  __device__ void scale(int half, auto factorsOf) {
    forEachPair(sums, half, [&](int dimension, float& low, float& high) {
      const float2 factors = factorsOf(dimension);
      low *= factors.x, high *= factors.y;
    });
  }

  // The weights of 16 keys, as the left operand of a product.
  __device__ void weights(int firstKey, uint32_t (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const auto& run = scores[firstKey / 8 + i / 2];
      a[i] = packPair(run[i % 2 * 2], run[i % 2 * 2 + 1]);
    }
  }

  // Calls write(dimension, pair) for the lane's part of one row's weighted mean of the cached values. Returns
  // the row's total weight as a base-2 logarithm. The whole warp must call.
  template <typename Write>
  __device__ float finish(int half, float factor, Write write) const {
    const float total = reduceLanes<4>(totals_[half], Sum{});
    factor *= total == 0 ? 0 : __fdividef(kWidened ? kWidenedShrink : 1, total);
    forEachPair(sums, half, [&](int dimension, float low, float high) {
      write(dimension, Run<float, 2>{low * factor, high * factor});
    });
    return largest_[half] + (total == 0 ? 0 : __log2f(total) - kWeightExponent);
  }

 private:
  static constexpr float kWeightExponent = kWidened ? 100 : 0;  // of kPartnerBoost

  // Calls visit(dimension, its sum, the next dimension's sum) for the lane's part of one row.
  __device__ static void forEachPair(auto& sums, int half, auto visit) {
#pragma unroll
    for (int run = 0; run < kHeadSize / 8; run++) {
      const int quad = threadIdx.x % 4, even = run / 2 * 2, index = 2 * half + run % 2;
      if constexpr (kWidened) {
        // Runs alternate between the even and the odd of 16 dimensions.
        visit(8 * even + 4 * quad + run % 2 * 2, sums[even][index], sums[even + 1][index]);
      } else {
        visit(8 * run + 2 * quad, sums[run][2 * half], sums[run][2 * half + 1]);
      }
    }
  }

  __device__ float exponentiate(int half, float factor) {
    float largest = -INFINITY;
#pragma unroll
    for (int i = 0; i < kKeys / 4; i++) largest = fmaxf(largest, scores[i / 2][2 * half + i % 2]);
    largest = fmaxf(largest_[half], reduceLanes<4>(largest, Largest{}) * factor);
    const float decay = fastExp2(largest_[half] - largest);
    largest_[half] = largest;
    totals_[half] *= decay;
#pragma unroll
    for (int i = 0; i < kKeys / 4; i++) {
      float& score = scores[i / 2][2 * half + i % 2];
      score = fastExp2(fmaf(score, factor, kWeightExponent - largest));
      totals_[half] += score;
    }
    return decay;
  }

  float largest_[2] = {kNoScore, kNoScore};
  float totals_[2] = {};  // of this lane's keys only
};

}  // namespace octavo::cuda
