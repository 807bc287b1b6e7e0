// The recurrent form. A block holds one head's state in registers, and takes the sequence's rows one by one.
#include "cuda/delta/gates.cuh"
#include "cuda/delta/kernels.h"
#include "cuda/delta/slot.cuh"
#include "cuda/reduce.cuh"

namespace octavo::cuda {
namespace {

constexpr int kWarps = 8;
// Besides its share of the state, each of the first warps has one input to prepare: a convolved part, or one of these.
enum Role { kDecays = kDeltaParts, kBeta, kOutput, kDeferred };

struct Parameters {
  DeltaOp op;
  const Step* step;
  DeltaSplit split;
  int placeHolders;
};

template <int kSize>
class Recurrence {
  // A thread has four channels of each vector, and as columns of the state those of an eighth of the keys.
  static constexpr int kAcross = kSize / 4, kDown = kWarps, kKeys = kSize / kDown;
  static constexpr int kKeyRun = kKeys < 4 ? kKeys : 4;
  using Four = Run<float, 4>;
  using Raw = uint2;  // four in bf16

  struct Prepared {
    Four vectors[kDecays + 1][kAcross];
    float beta;
  };

 public:
  struct Shared {
    // For each role: the taps; or the decays' biases and then decayLog; or the norm's gains.
    Four weights[kOutput + 1][kDeltaTaps][kWarp];
    Update<kSize> deferred[kDeltaDeferredRows];
    alignas(16) Raw recent[kDeltaRecentRows][kDeltaParts][kAcross];
    int savedSlots[kMaxDrafts + 1];
    int deferredCount;
    unsigned savedAge;
    Prepared rows[2];  // one is written while the other is still read
    // The decayed state's products with the key and the query, in parts.
    Four recalled[kDown][kAcross], answered[kDown][kAcross];
  };

  __device__ Recurrence(const Parameters& parameters, const Sequence& sequence, int head, Shared& shared)
      : op_(parameters.op), step_(*parameters.step), sequence_(sequence), head_(head), shared_(shared) {}

  __device__ void run(int firstRow) {
    const int firstSaved = sequence_.rowCount - sequence_.savedStateCount;
    const int* savedSlots = step_.at(sequence_.savedStates);
    if (threadIdx.x < sequence_.savedStateCount)
      copyWord(sharedAddress(shared_.savedSlots + threadIdx.x), savedSlots + threadIdx.x);
    copyWeights();
    if (firstRow > 0) awaitEarlierKernels();
    const int slot = firstRow > 0 ? savedSlotAfter(step_, sequence_, firstRow - 1) : sequence_.state;
    if (role_ == kDeferred) copyDeferred(slot, sequence_.rowCount == 1 && savedSlots[0] == slot);
    restore(slot);
    const Tensor& input = inputTensor();
    const bf16* source = input.row<bf16>(sequence_.firstRow + firstRow) + inputColumn();
    awaitAllCopies();
    __syncthreads();
    awaitEarlierKernels();
    Raw next = fetchAround(source);
    catchUp();
    for (int row = firstRow; row < sequence_.rowCount; row++) {
      const Raw raw = takesOneValue() ? spreadOne(next, source) : next;
      if (row + 1 < sequence_.rowCount) source += input.stride;
      next = fetchAround(source);
      Prepared& prepared = shared_.rows[row % 2];
      prepare(prepared, raw);
      __syncthreads();
      decayAndRead(prepared);
      // Between the barriers, no warp is convolving.
      const int savedSlot = shared_.savedSlots[max(row - firstSaved, 0)];
      if (row >= firstSaved && movesRecent()) *recentIn(savedSlot) = *ownRecent();
      __syncthreads();
      const Four change = write(prepared);
      if (role_ == kOutput) finish(row, prepared, change, widen(raw));
      if (row >= firstSaved) save(savedSlot, prepared, change);
    }
  }

 private:
  __device__ static Four widen(Raw raw) {
    const float2 low = unpackPair(raw.x), high = unpackPair(raw.y);
    return {low.x, low.y, high.x, high.y};
  }

  __device__ Run<float, kKeyRun> ownKeys(const void* vector, int first) const {
    return loadRun<kKeyRun>(static_cast<const float*>(vector) + down_ * kKeys + first);
  }
  // Or a slot's addresses would be worked out before the rows, and spilt.
  __device__ int headAnew() const {
    int head = head_;
    asm volatile("" : "+r"(head));
    return head;
  }
  __device__ Four* stateIn(int slot) const {
    return reinterpret_cast<Four*>(stateOf<kSize>(op_, slot, headAnew())) + down_ * kKeys * kAcross + across_;
  }
  __device__ uint4* recentIn(int slot) const {
    return reinterpret_cast<uint4*>(recentInput<kSize>(op_, slot, headAnew(), 0, 0)) + threadIdx.x;
  }
  __device__ uint4* ownRecent() const { return reinterpret_cast<uint4*>(shared_.recent) + threadIdx.x; }
  __device__ static bool movesRecent() { return threadIdx.x < sizeof(Shared::recent) / sizeof(uint4); }

  __device__ void restore(int slot) {
    if (movesRecent()) copyOrZero(sharedAddress(ownRecent()), recentIn(max(slot, 0)), slot >= 0);
    if (slot < 0) return;
    const Four* state = stateIn(slot);
#pragma unroll
    for (int i = 0; i < kKeys; i++) state_[i] = state[i * kAcross];
  }

  __device__ void copyDeferred(int slot, bool inPlace) const {
    const auto& deferred = Deferred<kSize>::of(op_, max(slot, 0), head_);
    const unsigned age = slot < 0 ? 0 : deferred.age, count = deferred.countAt(age, head_);
    if (lane_ == 0) shared_.deferredCount = count, shared_.savedAge = inPlace ? age + 1 : 0;
    for (int byte = lane_ * sizeof(Four); byte < count * sizeof(Update<kSize>); byte += kWarp * sizeof(Four)) {
      copyOrZero(sharedAddress(shared_.deferred) + byte, reinterpret_cast<const char*>(deferred.updates) + byte);
    }
  }

  __device__ void catchUp() {
#pragma unroll 1
    for (int index = 0; index < shared_.deferredCount; index++) {
      const Update<kSize>& update = shared_.deferred[index];
#pragma unroll
      for (int first = 0; first < kKeys; first += kKeyRun) {
        const auto decays = ownKeys(update.decays, first);
#pragma unroll
        for (int i = 0; i < 4 * kKeyRun; i++) state_[first + i / 4][i % 4] *= decays[i / 4];
      }
      addChange(update.keys, loadRun<4>(update.changes + 4 * across_));
    }
  }

  __device__ void save(int slot, const Prepared& prepared, const Four& change) const {
    auto& deferred = Deferred<kSize>::of(op_, slot, headAnew());
    if (threadIdx.x == 0) deferred.age = shared_.savedAge;
    if (const int count = deferred.countAt(shared_.savedAge, head_); count == 0) {
      Four* state = stateIn(slot);
#pragma unroll
      for (int i = 0; holdsState_ && i < kKeys; i++) state[i * kAcross] = state_[i];
    } else if (role_ == kDeferred && lane_ < kAcross) {
      Update<kSize>& update = deferred.updates[count - 1];
      storeRun(update.decays + 4 * across_, prepared.vectors[kDecays][across_]);
      storeRun(update.keys + 4 * across_, prepared.vectors[kDeltaKey][across_]);
      storeRun(update.changes + 4 * across_, change);
    }
  }

  __device__ bool takesOneValue() const { return role_ == kBeta || (role_ == kDecays && !op_.decaysByChannel()); }
  __device__ const Tensor& inputTensor() const {
    return role_ < kDeltaParts ? op_.inputOf(role_)
           : role_ == kDecays  ? op_.decay
           : role_ == kBeta    ? op_.beta
                               : op_.gate;
  }
  __device__ int inputColumn() const {
    return takesOneValue() ? head_ : op_.columnOf(min(role_, kDeltaValue), head_) + 4 * across_;
  }
  // One instruction serves every role: two that wrote the same register would make the second wait for the first.
  __device__ static Raw fetchAround(const bf16* source) {
    return __ldcg(reinterpret_cast<const Raw*>(reinterpret_cast<uintptr_t>(source) & ~(sizeof(Raw) - 1)));
  }
  __device__ static Raw spreadOne(Raw around, const bf16* source) {
    const uint32_t pair =
        __byte_perm(around.x, around.y, 0x1010 + 0x1111 * (reinterpret_cast<uintptr_t>(source) % sizeof(Raw)));
    return {pair, pair};
  }

  // Each lane reads only what it copied.
  __device__ Four& weights(int index) const { return shared_.weights[role_][index][lane_]; }

  __device__ void copyWeights() const {
    if (role_ < kDeltaParts) {
      const float* first = op_.convolution.row<float>(0) + op_.channelOf(role_, head_) + 4 * across_;
#pragma unroll
      for (int tap = 0; tap < kDeltaTaps; tap++)
        copyOrZero(sharedAddress(&weights(tap)), first + tap * op_.convolution.stride);
    } else if (role_ == kDecays) {
      const float* biases = op_.decayBias.row<float>(0) + inputColumn();
#pragma unroll
      for (int i = 0; i < 4; i++) copyWord(sharedAddress(&weights(0)[i]), biases + (takesOneValue() ? 0 : i));
      copyWord(sharedAddress(&weights(1)), op_.decayLog.row<float>(0) + head_);
    } else if (role_ == kOutput) {
      copyOrZero(sharedAddress(&weights(0)), op_.norm.weight.row<float>(0) + 4 * across_);
    }
  }

  __device__ void prepare(Prepared& prepared, Raw raw) {
    if (role_ == kBeta) prepared.beta = sigmoidOf(widen(raw)[0]);
    if (role_ > kDecays) return;
    const Four values = role_ == kDecays ? decays(widen(raw)) : convolve(raw);
    if (lane_ < kAcross) prepared.vectors[role_][across_] = values;
  }

  __device__ Four decays(const Four& raw) const {
    Four decays;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float log = logDecay(__expf(weights(1)[0]), raw[i] + weights(0)[i]), x = log / kLog2E;
      // The quick exponential leans one way near 1, which would add up over the rows that a weak decay keeps.
      decays[i] = x > -1.f / 32 ? 1 + x * (1 + x * (1.f / 2 + x * (1.f / 6))) : fastExp2(log);
    }
    return decays;
  }

  __device__ Four convolve(Raw raw) {
    const auto recent = [&](int row) -> Raw& { return shared_.recent[row][role_][across_]; };
    const Raw raws[] = {recent(0), recent(1), recent(2), raw};
    __syncwarp();
    if (lane_ < kAcross) recent(0) = raws[1], recent(1) = raws[2], recent(2) = raw;
    const Four rows[] = {widen(raws[0]), widen(raws[1]), widen(raws[2]), widen(raw)};
    Four values;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float sum = 0;
#pragma unroll
      for (int tap = 0; tap < kDeltaTaps; tap++) sum += weights(tap)[i] * rows[tap][i];
      values[i] = sum * sigmoidOf(sum);
      squares += values[i] * values[i];
    }
    if (role_ == kDeltaValue) return values;
    const float factor = lengthFactor<kSize>(role_, reduceLanes<kAcross>(squares, Sum{}));
#pragma unroll
    for (int i = 0; i < 4; i++) values[i] *= factor;
    return values;
  }

  __device__ void decayAndRead(const Prepared& prepared) {
    Four recalled = {}, answered = {};
#pragma unroll
    for (int first = 0; first < kKeys; first += kKeyRun) {
      const auto own = [&](int role) { return ownKeys(prepared.vectors[role], first); };
      const auto decays = own(kDecays), keys = own(kDeltaKey), queries = own(kDeltaQuery);
#pragma unroll
      for (int i = 0; i < 4 * kKeyRun; i++) {
        const float decayed = state_[first + i / 4][i % 4] *= decays[i / 4];
        recalled[i % 4] += keys[i / 4] * decayed;
        answered[i % 4] += queries[i / 4] * decayed;
      }
    }
    if (holdsState_) shared_.recalled[down_][across_] = recalled, shared_.answered[down_][across_] = answered;
  }

  __device__ Four sumDown(const Four (&parts)[kDown][kAcross]) const {
    Four sum = parts[0][across_];
#pragma unroll
    for (int down = 1; down < kDown; down++) {
      const Four part = parts[down][across_];
#pragma unroll
      for (int i = 0; i < 4; i++) sum[i] += part[i];
    }
    return sum;
  }

  __device__ void addChange(const void* keyVector, const Four& change) {
#pragma unroll
    for (int first = 0; first < kKeys; first += kKeyRun) {
      const auto keys = ownKeys(keyVector, first);
#pragma unroll
      for (int i = 0; i < 4 * kKeyRun; i++) {
        float& value = state_[first + i / 4][i % 4];
        value = fmaf(keys[i / 4], change[i % 4], value);
      }
    }
  }

  // Returns the change, which the key writes into the state.
  __device__ Four write(const Prepared& prepared) {
    const Four values = prepared.vectors[kDeltaValue][across_];
    Four change = sumDown(shared_.recalled);
#pragma unroll
    for (int i = 0; i < 4; i++) change[i] = prepared.beta * (values[i] - change[i]);
    addChange(prepared.vectors[kDeltaKey], change);
    return change;
  }

  __device__ static float dot(const Four& left, const Four& right) {
    return reduceLanes<kAcross>(left[0] * right[0] + left[1] * right[1] + left[2] * right[2] + left[3] * right[3],
                                Sum{});
  }

  // The new state answers the query with what the decayed one did, plus the change times the query's overlap with the
  // key.
  __device__ void finish(int row, const Prepared& prepared, const Four& change, const Four& gate) const {
    const float overlap = dot(prepared.vectors[kDeltaQuery][across_], prepared.vectors[kDeltaKey][across_]);
    Four output = sumDown(shared_.answered);
#pragma unroll
    for (int i = 0; i < 4; i++) output[i] += overlap * change[i];
    const float inverse = rsqrtf(dot(output, output) / kSize + op_.norm.epsilon);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      output[i] *= inverse * weights(0)[i] * sigmoidOf(gate[i]) * (op_.gateActivation == DeltaOp::silu ? gate[i] : 1);
    }
    if (lane_ < kAcross) storeRun(op_.output.row<bf16>(sequence_.firstRow + row) + inputColumn(), output);
  }

  const DeltaOp& op_;
  const Step& step_;
  const Sequence sequence_;
  const int head_;
  Shared& shared_;
  const int role_ = uniform(threadIdx.x / kWarp), lane_ = threadIdx.x % kWarp;
  const int across_ = threadIdx.x % kAcross, down_ = threadIdx.x / kAcross % kDown;
  const bool holdsState_ = kAcross == kWarp || threadIdx.x < kAcross * kDown;  // a small head leaves threads over

  Four state_[kKeys] = {};
};

template <int kSize>
__global__ void __launch_bounds__(kWarps* kWarp, 2) recur(const __grid_constant__ Parameters parameters) {
  auto& shared = *reinterpret_cast<typename Recurrence<kSize>::Shared*>(dynamicSharedMemory());
  letNextKernelStart();
  const int index = blockIdx.x / parameters.op.heads;
  if (index < parameters.step->sequences) {
    const Sequence& sequence = parameters.step->sequence(index);
    const int firstRow = parameters.split.chunkedRows(sequence);
    if (firstRow < sequence.rowCount) {
      Recurrence<kSize>(parameters, sequence, blockIdx.x % parameters.op.heads, shared).run(firstRow);
    }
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

Launch compileRecurrentDelta(Context& context, const DeltaOp& op, DeltaSplit split) {
  return withDeltaHeadSize(op, [&]<int kSize>() -> Launch {
    return [=, &context, kernel = context.load(recur<kSize>)](const StepShape& shape) {
      const int blocks = sequencesToVisit(shape, context.limits, split) * op.heads;
      if (blocks == 0) return;
      Grid grid{dim3(blocks), kWarps * kWarp, sizeof(typename Recurrence<kSize>::Shared)};
      if (blocks <= context.multiprocessors) grid = context.oneBlockEach(grid.threads);
      context.launch(kernel, grid, {op, context.step, split, context.multiprocessors});
    };
  });
}

}  // namespace octavo::cuda
