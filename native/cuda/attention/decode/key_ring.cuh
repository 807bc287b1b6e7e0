// Cached keys and values on their way through shared memory. Each round's keys come first, then its values.
#pragma once

#include "cuda/attention/decode/parameters.cuh"

namespace octavo::cuda::decode {

// The feeding warp and the attending ones each have their own, and pass the same slots in the same order.
template <typename S>
class KeyRing {
  using Row = S::Row;

 public:
  // The block must synchronise before it uses the ring.
  __device__ KeyRing(const Parameters& parameters, uint8_t* memory, int offset)
      : parameters_(parameters),
        control_(*reinterpret_cast<Control*>(memory)),
        start_(sharedAddress(memory) + offset),
        slots_(min(kMostSlots, (parameters.sharedBytes - offset) / S::kSlotBytes)) {
    if (threadIdx.x >= kMostSlots) return;
    control_.full[threadIdx.x].initialize(parameters.bulkCopies ? 1 : kWarp);
    control_.empty[threadIdx.x].initialize(kWarps);
  }

  __device__ void feed(const Task& task) {
#pragma unroll 1
    for (int round = task.firstKey; round < task.endKey; round += kRoundKeys) {
      const int end = min(round + kRoundKeys, task.endKey);
#pragma unroll 1
      for (int half = 0; half < 2; half++) {
#pragma unroll 1
        for (int key = round; key < end; key += S::kSlotKeys) {
          fill(task, half, key, max(0, min(S::kSlotKeys, min(end, task.cachedKeys) - key)));
        }
      }
      if (round == task.firstKey && task.allRun && task.work.parts == 1) prefetchPages(task, end);
    }
  }

  // Calls use(its address, batch) for each batch of a round's keys, or of its values.
  template <int kUnrolled>
  __device__ void take(int batches, auto use) {
    constexpr bool kShareSlot = S::kSlotKeys > kBatchKeys;
#pragma unroll kUnrolled
    for (int batch = 0; batch < batches; batch++) {
      if (!kShareSlot || batch == 0) control_.full[cursor_.stage].wait(cursor_.parity);
      use(slot() + (kShareSlot ? batch * kBatchKeys * Row::kBytes : 0), batch);
      if (kShareSlot && batch + 1 < batches) continue;
      __syncwarp();
      if (thread % kWarp == 0) control_.empty[cursor_.stage].arrive();
      cursor_.advance(slots_);
    }
  }

  unsigned thread = keptThreadIndex();

 private:
  __device__ uint32_t slot() const { return start_ + cursor_.stage * S::kSlotBytes; }

  __device__ const uint8_t* rowOf(const Task& task, int half, int key) const {
    const AttentionOp& op = parameters_.op;
    const size_t row = keyRowOf(op, task.blocks, task.kvHead, key) + half * op.blockSize;
    return static_cast<const uint8_t*>(op.cache.data) + row * Row::kBytes;
  }

  // A short context that outgrows the ring would otherwise wait for memory after the previous kernel has ended.
  __device__ void prefetchPages(const Task& task, int firstKey) const {
    const int run = min(parameters_.op.blockSize, 16), key = firstKey + thread % 16 * run;
    if (key >= task.cachedKeys) return;
    const uint8_t* const source = rowOf(task, thread / 16 % 2, key);
    const int bytes = run * Row::kBytes;
    HOPPER_ASM("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
  }

  __device__ void fill(const Task& task, int half, int firstKey, int count) {
    const int lane = thread % kWarp;
    Barrier& full = control_.full[cursor_.stage];
    control_.empty[cursor_.stage].wait(cursor_.parity ^ 1);
    if (parameters_.bulkCopies) {
      if (lane == 0) full.arriveExpecting(count * Row::kBytes);
      __syncwarp();
      // A part of the keys may start inside a page, but only with a batch.
      const int run = min(parameters_.op.blockSize, kBatchKeys);
#pragma unroll 1
      for (int index = lane * run; index < count; index += kWarp * run) {
        copyBulk(slot() + index * Row::kBytes, rowOf(task, half, firstKey + index),
                 min(run, count - index) * Row::kBytes, full, cachePolicy(!task.sharesKeys));
      }
    } else {
#pragma unroll 4
      for (unsigned byte = lane * kChunkBytes; byte < count * Row::kBytes; byte += kWarp * kChunkBytes) {
        copyOrZero(slot() + byte, rowOf(task, half, firstKey + byte / Row::kBytes) + byte % Row::kBytes);
      }
      full.arriveWhenCopiesLand();
    }
    cursor_.advance(slots_);
  }

  const Parameters& parameters_;
  Control& control_;
  const uint32_t start_;
  const int slots_;
  RingCursor cursor_;
};

}  // namespace octavo::cuda::decode
