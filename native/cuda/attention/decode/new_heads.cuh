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
        appended_(parameters.appended),
        task_(task),
        control_(*reinterpret_cast<Control*>(memory)),
        queries_(memory + layout.queries),
        newRows_(memory + layout.newRows),
        weights_(*reinterpret_cast<NormWeights<S::kHeadSize>*>(memory + layout.weights)),
        rotations_(reinterpret_cast<Rotation<S::kHeadSize>*>(&weights_ + 1)),
        first_(sourceOf(op_, task, threadIdx.x / Share::kLanes)) {
    asm volatile("" : "+l"(first_));  // or it would be worked out after the wait
    if (const int query = threadIdx.x; query < kMostQueries) {
      control_.outputs[query] = {query < task.queries() ? task.work.row + task.rowOf(query) : kNoRow,
                                 task.headOf(query) * S::kHeadSize};
    }
    if (appended_) return;
    if (threadIdx.x < task.newRows()) {
      control_.newCacheRows[threadIdx.x] = keyRowOf(op_, task.blocks, task.kvHead, task.cachedKeys + threadIdx.x);
    }
    weights_.fill(op_, kAttenders);
    constexpr int kPairs = S::kHeadSize / 2;
#pragma unroll 1
    for (int i = threadIdx.x; i < task.newRows() * kPairs; i += kAttenders) {
      rotations_[i / kPairs].set(op_, task.cachedKeys + i / kPairs, i % kPairs);
    }
  }

  // For the feeding warp, which is a task ahead. A lane takes a head.
  __device__ static void prefetch(const AttentionOp& op, const Task& task) {
    if constexpr (S::kMostTiles > 1) {
#pragma unroll 1
      for (int index = threadIdx.x % kWarp; index < headCount(task); index += kWarp) {
        const bf16* const source = sourceOf(op, task, index);
        for (int dimension = 0; dimension < S::kHeadSize; dimension += 64) prefetchToL2(source + dimension);
      }
    }
  }

  __device__ void prepare() const {
    const int count = headCount(task_), inWarp = threadIdx.x % kWarp / Share::kLanes;
    int index = threadIdx.x / Share::kLanes;
    auto next = Share::load(op_, first_);
#pragma unroll 1
    for (; index - inWarp < count; index += kPerTurn) {
      const auto raw = next;
      if (index - inWarp + kPerTurn < count) next = Share::load(op_, sourceOf(op_, task_, index + kPerTurn));
      const Head head = headAt(op_, task_, min(index, count - 1));
      Share share(raw);
      if (!appended_) share.transform(op_, head.kind, weights_, rotations_[head.row - task_.firstNewRow]);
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
  __device__ static Head headAt(const AttentionOp& op, const Task& task, int index) {
    const int past = index - task.queries();
    if (past < 0) return {HeadKind::query, task.work.row + task.rowOf(index), task.headOf(index)};
    return {past & 1 ? HeadKind::value : HeadKind::key, task.firstNewRow + (past >> 1),
            op.heads + (past & 1) * op.kvHeads + task.kvHead};
  }

  __device__ static int headCount(const Task& task) { return task.queries() + 2 * task.newRows(); }
  __device__ static const bf16* sourceOf(const AttentionOp& op, const Task& task, int index) {
    const Head head = headAt(op, task, min(index, headCount(task) - 1));
    return op.qkv.row<bf16>(head.row) + head.index * S::kHeadSize;
  }

  __device__ void storeQuery(const Share& share, int query) const {
    share.template forEachQueryRun<typename S::Math>(
        op_, [&](int dimension, const auto& pairs) { S::Queries::store(queries_, query, dimension, pairs); });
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
  const bool appended_;
  const Task task_;
  Control& control_;
  uint8_t *const queries_, *const newRows_;
  NormWeights<S::kHeadSize>& weights_;
  Rotation<S::kHeadSize>* const rotations_;
  const bf16* first_;
};

}  // namespace octavo::cuda::decode
