// The recurrent form. A block holds one head's state in registers, and takes the sequence's rows one by one.
#include "cuda/delta/kernels.h"
#include "cuda/delta/row_group.cuh"
#include "cuda/wide_load.cuh"

namespace octavo::cuda {
namespace {

struct Parameters {
  DeltaOp op;
  const Step* step;
  DeltaSplit split;
  int placeHolders;
};

// A warp has 16 value channels of the state, so warps exchange nothing from row to row. A lane has four of them, for an
// eighth of the keys.
template <int kSize>
class State {
  static constexpr int kKeys = kSize / 8, kKeyRun = kKeys < 4 ? kKeys : 4;

 public:
  __device__ static int firstChannel() { return threadIdx.x / kWarp * 16 + threadIdx.x % 4 * 4; }
  // A small head leaves warps over.
  __device__ static bool isHeld() { return kSize / 16 * kWarp >= kRecurrentThreads || firstChannel() < kSize; }

  __device__ void load(const float* stored) {
    eachKey([&](Four& values, int key) {
      values = loadWithNeighbours(reinterpret_cast<const Four*>(stored + (firstKey() + key) * kSize + firstChannel()));
    });
  }
  __device__ void store(float* stored) {
    eachKey([&](Four& values, int key) { storeRun(stored + (firstKey() + key) * kSize + firstChannel(), values); });
  }

  __device__ void decay(const float* decays) {
    eachValue(decays, [](float& value, float decay, int) { value = __fmul_rn(value, decay); });
  }
  __device__ void add(const float* keys, const Four& change) {
    eachValue(keys, [&](float& value, float key, int i) { value = fmaf(key, change[i], value); });
  }

  // Sᵀ · vector, for the lane's channels.
  __device__ Four times(const float* vector) {
    Four sums = {};
    eachValue(vector, [&](float& value, float factor, int i) { sums[i] = fmaf(factor, value, sums[i]); });
#pragma unroll
    for (int distance = 4; distance < kWarp; distance *= 2) {
#pragma unroll
      for (int i = 0; i < 4; i++) sums[i] += __shfl_xor_sync(kAllLanes, sums[i], distance);
    }
    return sums;
  }

 private:
  __device__ static int firstKey() { return threadIdx.x % kWarp / 4 * kKeyRun; }

  // Keys count from the lane's first.
  template <typename Visit>
  __device__ void eachKey(Visit visit) {
#pragma unroll
    for (int i = 0; i < kKeys; i++) visit(values_[i], i / kKeyRun * 8 * kKeyRun + i % kKeyRun);
  }

  // Calls visit(value, its key's element of `vector`, its channel among the lane's).
  template <typename Visit>
  __device__ void eachValue(const float* vector, Visit visit) {
    Run<float, kKeyRun> elements;
    eachKey([&](Four& values, int key) {
      if (key % kKeyRun == 0) elements = loadRun<kKeyRun>(vector + firstKey() + key);
#pragma unroll
      for (int i = 0; i < 4; i++) visit(values[i], elements[key % kKeyRun], i);
    });
  }

  Four values_[kKeys] = {};
};

template <int kSize>
struct Shared {
  RowGroup<kSize> group;
  Update<kSize> deferred[kDeltaDeferredRows];
  int savedSlots[kMaxDrafts + 1];
};

template <int kSize>
class Recurrence {
 public:
  // The rows before `firstRow` took the chunked form.
  __device__ Recurrence(const Parameters& parameters, const Sequence& sequence, int firstRow, Shared<kSize>& shared)
      : op_(parameters.op),
        shared_(shared),
        stepRow_(sequence.firstRow + firstRow),
        rows_(sequence.rowCount - firstRow),
        firstSaved_(rows_ - sequence.savedStateCount) {
    const int* savedSlots = parameters.step->at(sequence.savedStates);
    if (threadIdx.x < sequence.savedStateCount)
      copyWord(sharedAddress(shared.savedSlots + threadIdx.x), savedSlots + threadIdx.x);
    if (firstRow > 0) awaitEarlierKernels();
    const int slot = firstRow > 0 ? savedSlots[0] : sequence.state;
    restore(slot);
    inPlaceSlot_ = sequence.rowCount == 1 ? slot : kNoState;
    commitCopies();
  }

  __device__ void run() {
    RowGroup<kSize>& group = shared_.group;
    awaitEarlierKernels();
#pragma unroll 1
    for (int first = 0; first < rows_; first += kGroupRows) {
      const int count = min(kGroupRows, rows_ - first);
      group.request(op_, head_, stepRow_ + first, first, count);
      commitCopies();
      awaitCopies<1>();
      __syncthreads();
      if (first == 0) catchUp();
      awaitCopies<0>();
      __syncthreads();
      group.prepare(op_, head_, stepRow_ + first, first, count);
      __syncthreads();
#pragma unroll 1
      for (int index = 0; index < count; index++) take(first + index, group.rows[index]);
      __syncthreads();
      if (const int warp = uniform(threadIdx.x / kWarp); warp < count) group.finish(op_, head_, stepRow_ + first, warp);
    }
  }

 private:
  __device__ void restore(int slot) {
    const auto& deferred = Deferred<kSize>::of(op_, max(slot, 0), head_);
    if (slot >= 0) {
      age_ = deferred.age;
      if (state_.isHeld()) state_.load(stateOf<kSize>(op_, slot, head_));
    }
    shared_.group.requestEarly(op_, head_, slot);
    const int bytes = deferred.countAt(age_, head_) * sizeof(Update<kSize>);
#pragma unroll 1
    for (int byte = threadIdx.x * sizeof(Four); byte < bytes; byte += kRecurrentThreads * sizeof(Four)) {
      copyOrZero(sharedAddress(shared_.deferred) + byte, reinterpret_cast<const char*>(deferred.updates) + byte);
    }
  }

  __device__ void catchUp() {
    if (!state_.isHeld()) return;
#pragma unroll 1
    for (int index = 0; index < Deferred<kSize>::countAt(age_, head_); index++) {
      const Update<kSize>& update = shared_.deferred[index];
      state_.decay(update.decays);
      state_.add(update.keys, loadRun<4>(update.changes + state_.firstChannel()));
    }
  }

  __device__ void take(int row, PreparedRow<kSize>& prepared) {
    Four change;
    if (state_.isHeld()) {
      const Four values = loadRun<4>(prepared.vectors[kDeltaValue] + state_.firstChannel());
      state_.decay(prepared.decays);
      change = state_.times(prepared.vectors[kDeltaKey]);
#pragma unroll
      for (int i = 0; i < 4; i++) change[i] = prepared.beta * (values[i] - change[i]);
      state_.add(prepared.vectors[kDeltaKey], change);
      storeRun(prepared.answers + state_.firstChannel(), state_.times(prepared.vectors[kDeltaQuery]));
    }
    if (row >= firstSaved_) save(row, prepared, change);
  }

  __device__ void save(int row, const PreparedRow<kSize>& prepared, const Four& change) {
    const int slot = shared_.savedSlots[row - firstSaved_], channel = state_.firstChannel();
    const unsigned age = slot == inPlaceSlot_ ? age_ + 1 : 0;
    auto& deferred = Deferred<kSize>::of(op_, slot, head_);
    shared_.group.saveRecent(op_, head_, slot, row);
    if (threadIdx.x == 0) deferred.age = age;
    if (!state_.isHeld()) return;
    const int count = deferred.countAt(age, head_);
    if (count == 0) return state_.store(stateOf<kSize>(op_, slot, head_));
    Update<kSize>& update = deferred.updates[count - 1];
    storeRun(update.decays + channel, loadRun<4>(prepared.decays + channel));
    storeRun(update.keys + channel, loadRun<4>(prepared.vectors[kDeltaKey] + channel));
    storeRun(update.changes + channel, change);
  }

  const DeltaOp& op_;
  Shared<kSize>& shared_;
  const int head_ = blockIdx.x % op_.heads;
  const int stepRow_, rows_, firstSaved_;
  int inPlaceSlot_;
  unsigned age_ = 0;
  State<kSize> state_;
};

template <int kSize>
__global__ void __launch_bounds__(kRecurrentThreads, 2) recur(const __grid_constant__ Parameters parameters) {
  auto& shared = *reinterpret_cast<Shared<kSize>*>(dynamicSharedMemory());
  letNextKernelStart();
  const int index = blockIdx.x / parameters.op.heads;
  if (index < parameters.step->sequences) {
    const Sequence& sequence = parameters.step->sequence(index);
    const int firstRow = parameters.split.chunkedRows(sequence);
    if (firstRow < sequence.rowCount) Recurrence<kSize>(parameters, sequence, firstRow, shared).run();
  }
  if (blockIdx.x < parameters.placeHolders) awaitEarlierKernels();
}

// Up to the last sequence that has rows for this form.
int sequencesToVisit(const StepShape& shape, const StepLimits& limits, DeltaSplit split) {
  if (!shape.step) return std::min(shape.tokens, limits.sequences);
  const auto isDone = [&](const Sequence& sequence) { return split.chunkedRows(sequence) == sequence.rowCount; };
  int count = shape.step->sequences;
  while (count > 0 && isDone(shape.step->sequence(count - 1))) count--;
  return count;
}

}  // namespace

DeltaLaunch compileRecurrentDelta(Context& context, const DeltaOp& op) {
  return withDeltaHeadSize(op, [&]<int kSize>() -> DeltaLaunch {
    return [=, &context, kernel = context.load(recur<kSize>)](const StepShape& shape, DeltaSplit split) {
      const int blocks = sequencesToVisit(shape, context.limits, split) * op.heads;
      if (blocks == 0) return;
      Grid grid{dim3(blocks), kRecurrentThreads, sizeof(Shared<kSize>)};
      if (blocks <= context.multiprocessors) grid = context.oneBlockEach(grid.threads);
      context.launch(kernel, grid, {op, context.step, split, context.multiprocessors});
    };
  });
}

}  // namespace octavo::cuda
