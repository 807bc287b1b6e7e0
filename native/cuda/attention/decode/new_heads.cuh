// A task's queries, and the keys and values that the cache lacks, from raw projections to shared memory.
#pragma once

#include "cuda/attention/decode/parameters.cuh"

namespace octavo::cuda::decode {

// Every block of a span works out the new keys and values for itself, and one of them also caches the span's own.
template <typename S>
class NewHeads {
  using Share = HeadShare<S::kHeadSize>;
  static constexpr int kPerTurn = kAttenders / Share::kLanes;

 public:
  // Needs nothing of the previous kernel. The attenders must synchronise before they call `prepare`.
  __device__ NewHeads(const Parameters& parameters, const Task& task, uint8_t* memory, const Layout<S>& layout)
      : op_(parameters.op),
        task_(task),
        control_(*reinterpret_cast<Control*>(memory)),
        queries_(memory + layout.queries),
        newRows_(memory + layout.newRows),
        weights_(*reinterpret_cast<NormWeights<S::kHeadSize>*>(memory + layout.weights)),
        rotations_(reinterpret_cast<Rotation<S::kHeadSize>*>(&weights_ + 1)),
        rows_(task.lastKey() + 1 - task.cachedKeys),
        first_(sourceOf(threadIdx.x / Share::kLanes)) {
    asm volatile("" : "+l"(first_));  // or it would be worked out after the wait
    if (const int query = threadIdx.x; query < kMostQueries) {
      control_.outputs[query] = {query < task.queries() ? task.work.row + task.rowOf(query) : kNoRow,
                                 task.headOf(query) * S::kHeadSize};
    }
    if (task.appended) return;
    if (threadIdx.x < rows_) {
      control_.newCacheRows[threadIdx.x] = keyRowOf(op_, task.blocks, task.kvHead, task.cachedKeys + threadIdx.x);
    }
    weights_.fill(op_, kAttenders);
    constexpr int kPairs = S::kHeadSize / 2;
#pragma unroll 1
    for (int i = threadIdx.x; i < rows_ * kPairs; i += kAttenders) {
      rotations_[i / kPairs].set(op_, task.cachedKeys + i / kPairs, i % kPairs);
    }
  }

  __device__ void prepare() const {
    const int count = headCount(), inWarp = threadIdx.x % kWarp / Share::kLanes;
    int index = threadIdx.x / Share::kLanes;
    auto next = Share::load(op_, first_);
#pragma unroll 1
    for (; index - inWarp < count; index += kPerTurn) {
      const auto raw = next;
      if (index - inWarp + kPerTurn < count) next = Share::load(op_, sourceOf(index + kPerTurn));
      const Head head = headAt(min(index, count - 1));
      Share share(raw);
      if (!task_.appended) share.transform(op_, head.kind, weights_, rotations_[head.row - task_.firstNewRow]);
      if (index >= count) continue;
      head.kind == HeadKind::query ? storeQuery(share, index) : storeNew(share, head);
    }
  }

 private:
  struct Head {
    HeadKind kind;
    int row, index;  // in qkv
  };

  // The queries, then a key and a value for each new row.
  __device__ Head headAt(int index) const {
    const int past = index - task_.queries();
    if (past < 0) return {HeadKind::query, task_.work.row + task_.rowOf(index), task_.headOf(index)};
    return {past & 1 ? HeadKind::value : HeadKind::key, task_.firstNewRow + (past >> 1),
            op_.heads + (past & 1) * op_.kvHeads + task_.kvHead};
  }

  __device__ int headCount() const { return task_.queries() + 2 * rows_; }
  __device__ const bf16* sourceOf(int index) const {
    const Head head = headAt(min(index, headCount() - 1));
    return op_.qkv.row<bf16>(head.row) + head.index * S::kHeadSize;
  }

  __device__ void storeQuery(const Share& share, int query) const {
    share.forEachRun(op_, [&](int dimension, const auto& run) {
      Run<uint32_t, Share::kRun / 2> pairs;
#pragma unroll
      for (int i = 0; i < Share::kRun / 2; i++) pairs[i] = S::Math::packQuery(run[2 * i], run[2 * i + 1]);
      S::Queries::store(queries_, query, dimension, pairs);
    });
  }

  __device__ void storeNew(const Share& share, Head head) const {
    using Cached = S::Cached;
    const int row = head.row - task_.firstNewRow, half = head.kind == HeadKind::value;
    share.template storeCached<Cached>(op_, newRows_, 2 * row + half, task_.cachedKeys + row);
    if (!task_.caches || head.row < task_.work.row) return;
    share.template storeCached<Cached>(op_, op_.cache.data, control_.newCacheRows[row] + half * op_.blockSize,
                                       task_.cachedKeys + row);
  }

  const AttentionOp& op_;
  const Task task_;
  Control& control_;
  uint8_t *const queries_, *const newRows_;
  NormWeights<S::kHeadSize>& weights_;
  Rotation<S::kHeadSize>* const rotations_;
  const int rows_;
  const bf16* first_;
};

}  // namespace octavo::cuda::decode
