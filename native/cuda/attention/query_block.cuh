// What one block of a prefill kernel attends for.
//
// The query rows of a span and a KV head are its tokens times the heads of the group, so that all of them share
// each load of keys. A block takes kRows of them.
#pragma once

#include "cuda/attention/heads.cuh"
#include "cuda/attention/kernels.h"

namespace octavo::cuda {

template <int kRows, int kKeys>
class QueryBlock {
 public:
  static int countPerSpan(const AttentionOp& op) {
    return op.kvHeads * ceilDivide(kPrefillSpanTokens * widestGroup(op), kRows);
  }

  __device__ QueryBlock(const AttentionOp& op, const AttentionWork& span, int index)
      : op_(op), span_(span), kvHead_(index % op.kvHeads), firstHead_(op.firstHeadOf(kvHead_)) {
    heads_ = op.firstHeadOf(kvHead_ + 1) - firstHead_;
    firstRow_ = index / op.kvHeads * kRows;
    rows_ = min(kRows, span.rowCount * heads_ - firstRow_);
    if (empty()) return;
    firstPosition_ = positionOf(0), lastPosition_ = positionOf(rows_ - 1);
  }

  __device__ bool empty() const { return rows_ <= 0; }
  // Keys are taken kKeys at a time, from firstKey() while they start at or before lastKey().
  __device__ int firstKey() const { return op_.firstKeySeenFrom(firstPosition_) / kKeys * kKeys; }
  __device__ int lastKey() const { return lastPosition_; }

  // Keys past the last repeat it: the mask hides them, but would not hide an unwritten NaN among the values.
  __device__ uint32_t cacheRowOf(const Step& step, int key) const {
    return keyRowOf(op_, step.at(span_.blocks), kvHead_, min(key, lastPosition_));
  }

  // Rows past the end repeat the last one.
  __device__ const bf16* query(int row) const {
    row = min(row, rows_ - 1);
    return op_.qkv.row<bf16>(span_.row + tokenOf(row)) + columnOf(row);
  }

  // For a warp whose softmax starts at `firstRow`.
  __device__ void mask(auto& softmax, int firstRow, int firstKey) const {
    if (firstKey + kKeys - 1 <= firstPosition_ && firstKey >= op_.firstKeySeenFrom(lastPosition_)) return;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int position = positionOf(laneRow(firstRow, half));
      softmax.mask(half, op_.firstKeySeenFrom(position) - firstKey, position - firstKey);
    }
  }

  __device__ void write(auto& softmax, int firstRow) const {
    if (op_.gated) applyGates(softmax, firstRow);
    const auto writeAs = [&](auto* output) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int row = laneRow(firstRow, half);
        auto* head = output + size_t(span_.row + tokenOf(row)) * op_.output.stride + columnOf(row);
        softmax.finish(half, __fdividef(op_.valueScale, op_.outputScale), [&](int dimension, Run<float, 2> pair) {
          if (row < rows_) storeRun(head + dimension, pair);
        });
      }
    };
    op_.output.dtype == DType::f8 ? writeAs(op_.output.row<f8>(0)) : writeAs(op_.output.row<bf16>(0));
  }

 private:
  __device__ void applyGates(auto& softmax, int firstRow) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const bf16* gates = query(laneRow(firstRow, half)) + op_.firstGateColumn();
      softmax.scale(half, [&](int dimension) {
        const float2 pair = unpackPair(*reinterpret_cast<const uint32_t*>(gates + dimension));
        return float2{gateFactor(pair.x), gateFactor(pair.y)};
      });
    }
  }

  __device__ static int laneRow(int firstRow, int half) { return firstRow + 8 * half + threadIdx.x % kWarp / 4; }
  __device__ int tokenOf(int row) const { return (firstRow_ + row) / heads_; }
  __device__ int positionOf(int row) const { return span_.position + tokenOf(row); }
  __device__ int columnOf(int row) const { return (firstHead_ + (firstRow_ + row) % heads_) * op_.headSize; }

  const AttentionOp& op_;
  const AttentionWork span_;
  const int kvHead_, firstHead_;
  int heads_, firstRow_, rows_, firstPosition_, lastPosition_;
};

}  // namespace octavo::cuda
