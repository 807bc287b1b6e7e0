// The streaming softmax of 16 query rows, in the registers of a warp and in the layout of its tensor-core sums.
#pragma once

#include "cuda/attention/operands.cuh"
#include "cuda/reduce.cuh"

namespace octavo::cuda {

constexpr int kQueryTileRows = 16;
// Stands in for the largest score until one is seen. It is finite, so that no difference is NaN.
constexpr float kNoScore = -1e30f;

// A lane holds two rows, and `half` picks one.
__device__ inline int laneRow(int half) { return threadIdx.x % kWarp / 4 + 8 * half; }

struct RowTotal {
  float factor;     // turns the row's sums into its mean
  float logWeight;  // base 2
};
using RowTotals = Run<RowTotal, 2>;

// Keys and values are Operands<Cached>. kInterleaved: runs of sums alternate between the even and the odd of 16
// dimensions, as transposing pairs of f8 leaves them.
template <int kHeadSize, int kKeys, typename Cached = bf16, bool kInterleaved = sizeof(Cached) == 1>
class Softmax {
  using Math = Operands<Cached>;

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

  // Ends the rows, and leaves their sums to the caller. The whole warp must call.
  __device__ RowTotals takeTotals() {
    RowTotals rows;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float total = reduceLanes<4>(totals_[half], Sum{});
      rows[half] = total == 0 ? RowTotal{0, kNoScore}
                              : RowTotal{fastReciprocal(total) * Math::kShrink,
                                         largest_[half] + (__log2f(total) - Math::kWeightExponent)};
      largest_[half] = kNoScore, totals_[half] = 0;
    }
    return rows;
  }

  // Turns scores into weights, and returns what each row's earlier sums must be rescaled by. That is 1 until a
  // weight would pass 2^slack.
  __device__ float2 exponentiate(float scale, float slack = 0) {
    const float factor = scale * (kLog2E * Math::kShrink);
    return {exponentiateRow(0, factor, slack), exponentiateRow(1, factor, slack)};
  }

  __device__ void rescale(float2 decay) {
#pragma unroll
    for (int i = 0; i < kHeadSize / 2; i++) sums[i / 4][i % 4] *= i % 4 < 2 ? decay.x : decay.y;
  }

  // The weights of 16 keys, as the left operand of a product.
  __device__ void weights(int firstKey, uint32_t (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const auto& run = scores[firstKey / 8 + i / 2];
      a[i] = Math::pack(run[i % 2 * 2], run[i % 2 * 2 + 1]);
    }
  }

  // Calls visit(dimension, its sum, the next dimension's sum) for the lane's part of one row.
  __device__ void forEachPair(int half, auto visit) { forEachPair(half, 0, kHeadSize, visit); }

  // The same for `count` dimensions from `first` on. 16 divides both.
  __device__ void forEachPair(int half, int first, int count, auto visit) {
#pragma unroll
    for (int run = first / 8; run < (first + count) / 8; run++) {
      const int quad = threadIdx.x % 4, even = run / 2 * 2, index = 2 * half + run % 2;
      if constexpr (kInterleaved) {
        visit(8 * even + 4 * quad + run % 2 * 2, sums[even][index], sums[even + 1][index]);
      } else {
        visit(8 * run + 2 * quad, sums[run][2 * half], sums[run][2 * half + 1]);
      }
    }
  }

 private:
  __device__ float exponentiateRow(int half, float factor, float slack) {
    float largest = -INFINITY;
#pragma unroll
    for (int i = 0; i < kKeys / 4; i++) largest = fmaxf(largest, scores[i / 2][2 * half + i % 2]);
    largest = reduceLanes<4>(largest, Largest{}) * factor;
    if (!(largest > largest_[half] + slack)) largest = largest_[half];
    const float decay = fastExp2(largest_[half] - largest);
    largest_[half] = largest;
    totals_[half] *= decay;
#pragma unroll
    for (int i = 0; i < kKeys / 4; i++) {
      float& score = scores[i / 2][2 * half + i % 2];
      score = fastExp2(fmaf(score, factor, Math::kWeightExponent - largest));
      totals_[half] += score;
    }
    return decay;
  }

  float largest_[2] = {kNoScore, kNoScore};
  float totals_[2] = {};  // of this lane's keys only
};

}  // namespace octavo::cuda
