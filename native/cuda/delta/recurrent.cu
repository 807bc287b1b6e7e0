// The recurrent form. A block holds one head's state in registers, and takes the sequence's rows one by one.
#include "cuda/delta/gates.cuh"
#include "cuda/delta/kernels.h"
#include "cuda/reduce.cuh"

namespace octavo::cuda {
namespace {

// A warp prepares each convolved part, and the last one the decays.
constexpr int kWarps = kDeltaParts + 1;
constexpr int kDecays = kDeltaParts;
constexpr int kLaneChannels = 4;

struct Parameters {
  DeltaOp op;
  const Step* step;
  DeltaSplit split;
  int placeHolders;
};

template <int kSize>
class Recurrence {
  // A warp has whole columns of the state, so sums over keys stay within it.
  static constexpr int kColumns = kSize < 32 ? 2 : 4;
  static constexpr int kLanesAcross = kSize / kWarps / kColumns;
  static constexpr int kLanesDown = kWarp / kLanesAcross;
  static constexpr int kKeys = kSize / kLanesDown;
  static constexpr int kKeyRun = kKeys < 4 ? kKeys : 4;
  static constexpr int kChannelLanes = kSize / kLaneChannels;  // the others repeat their work

  using Channels = Run<bf16, kLaneChannels>;
  using Columns = Run<float, kColumns>;

  struct RowInputs {
    Channels channels;
    Run<bf16, kColumns> gate;
    bf16 beta;
    int savedSlot;
  };

 public:
  struct Shared {
    alignas(16) float prepared[kWarps][kSize];
    Run<float, kWarps> squares;
  };

  __device__ Recurrence(const Parameters& parameters, const Sequence& sequence, int head, Shared& shared)
      : op_(parameters.op), step_(*parameters.step), sequence_(sequence), head_(head), shared_(shared) {}

  __device__ void run(int firstRow) {
    if (firstRow > 0) awaitEarlierKernels();
    restore(firstRow > 0 ? savedSlotAfter(step_, sequence_, firstRow - 1) : sequence_.state);
    loadWeights();
    awaitEarlierKernels();
    RowInputs next = fetch(firstRow);
    for (int row = firstRow; row < sequence_.rowCount; row++) {
      const RowInputs inputs = next;
      if (row + 1 < sequence_.rowCount) next = fetch(row + 1);
      storeRun(shared_.prepared[warp_] + channel_,
               warp_ == kDecays ? decays(inputs.channels) : convolve(inputs.channels));
      __syncthreads();
      const Columns output = advance(sigmoidOf(inputs.beta));
      if (inputs.savedSlot >= 0) save(inputs.savedSlot);
      finish(row, output, inputs.gate);
    }
  }

 private:
  __device__ int keyOf(int i) const { return (i / kKeyRun * kLanesDown + down_) * kKeyRun + i % kKeyRun; }

  __device__ void restore(int slot) {
    if (slot < 0) return;
    const float* state = stateOf<kSize>(op_, slot, head_) + column_;
#pragma unroll
    for (int i = 0; i < kKeys; i++) state_[i] = loadRun<kColumns>(state + keyOf(i) * kSize);
    if (warp_ == kDecays) return;
#pragma unroll
    for (int row = 0; row < kDeltaRecentRows; row++) {
      recent_[row] = loadRun<kLaneChannels>(recentInput<kSize>(op_, slot, head_, row, warp_) + channel_);
    }
  }

  __device__ void save(int slot) const {
    float* state = stateOf<kSize>(op_, slot, head_) + column_;
#pragma unroll
    for (int i = 0; i < kKeys; i++) storeRun(state + keyOf(i) * kSize, state_[i]);
    if (warp_ == kDecays || lane_ >= kChannelLanes) return;
#pragma unroll
    for (int row = 0; row < kDeltaRecentRows; row++) {
      *reinterpret_cast<Channels*>(recentInput<kSize>(op_, slot, head_, row, warp_) + channel_) = recent_[row];
    }
  }

  __device__ void loadWeights() {
    gains_ = loadRun<kColumns>(op_.norm.weight.row<float>(0) + column_);
    if (warp_ != kDecays) {
#pragma unroll
      for (int tap = 0; tap < kDeltaTaps; tap++) {
        weights_[tap] =
            loadRun<kLaneChannels>(op_.convolution.row<float>(tap) + op_.channelOf(warp_, head_) + channel_);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kLaneChannels; i++) weights_[0][i] = op_.decayBias.row<float>(0)[decayColumn(i)];
    weights_[1][0] = decayRate(op_, head_);
  }

  __device__ int decayColumn(int i) const { return op_.decaysByChannel() ? head_ * kSize + channel_ + i : head_; }

  __device__ RowInputs fetch(int row) const {
    const int token = sequence_.firstRow + row;
    RowInputs inputs;
    if (warp_ != kDecays) {
      inputs.channels =
          loadRun<kLaneChannels>(op_.inputOf(warp_).row<bf16>(token) + op_.columnOf(warp_, head_) + channel_);
    } else {
#pragma unroll
      for (int i = 0; i < kLaneChannels; i++) inputs.channels[i] = op_.decay.row<bf16>(token)[decayColumn(i)];
    }
    inputs.gate = loadRun<kColumns>(op_.gate.row<bf16>(token) + head_ * kSize + column_);
    inputs.beta = op_.beta.row<bf16>(token)[head_];
    inputs.savedSlot = savedSlotAfter(step_, sequence_, row);
    return inputs;
  }

  // The quick exponential leans one way near 1, which would add up over the rows that a weak decay keeps.
  __device__ Run<float, kLaneChannels> decays(const Channels& raw) const {
    Run<float, kLaneChannels> decays;
#pragma unroll
    for (int i = 0; i < kLaneChannels; i++) {
      decays[i] = 1 + expm1f(logDecay(weights_[1][0], float(raw[i]) + weights_[0][i]) * (1 / kLog2E));
    }
    return decays;
  }

  __device__ Run<float, kLaneChannels> convolve(const Channels& raw) {
    Run<float, kLaneChannels> values;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kLaneChannels; i++) {
      float sum = weights_[kDeltaRecentRows][i] * float(raw[i]);
#pragma unroll
      for (int row = 0; row < kDeltaRecentRows; row++) sum += weights_[row][i] * float(recent_[row][i]);
      values[i] = sum * sigmoidOf(sum);
      squares += values[i] * values[i];
    }
    recent_[0] = recent_[1], recent_[1] = recent_[2], recent_[2] = raw;
    if (warp_ == kDeltaValue) return values;
    const float factor = lengthFactor<kSize>(warp_, reduceLanes<kChannelLanes>(squares, Sum{}));
#pragma unroll
    for (int i = 0; i < kLaneChannels; i++) values[i] *= factor;
    return values;
  }

  __device__ static float sumDown(float value) {
#pragma unroll
    for (int distance = kLanesAcross; distance < kWarp; distance *= 2)
      value += __shfl_xor_sync(kAllLanes, value, distance);
    return value;
  }

  // Calls body(a row of the state, the key's channel, that of another prepared vector).
  template <typename Body>
  __device__ void forEachKey(int other, Body body) {
#pragma unroll
    for (int i = 0; i < kKeys; i += kKeyRun) {
      const auto keys = loadRun<kKeyRun>(shared_.prepared[kDeltaKey] + keyOf(i));
      const auto others = loadRun<kKeyRun>(shared_.prepared[other] + keyOf(i));
#pragma unroll
      for (int j = 0; j < kKeyRun; j++) body(state_[i + j], keys[j], others[j]);
    }
  }

  __device__ Columns advance(float beta) {
    Columns change = {}, output = {};
    forEachKey(kDecays, [&](Columns& state, float key, float decay) {
#pragma unroll
      for (int i = 0; i < kColumns; i++) change[i] += key * (state[i] *= decay);
    });
    const Columns values = loadRun<kColumns>(shared_.prepared[kDeltaValue] + column_);
#pragma unroll
    for (int i = 0; i < kColumns; i++) change[i] = beta * (values[i] - sumDown(change[i]));
    forEachKey(kDeltaQuery, [&](Columns& state, float key, float query) {
#pragma unroll
      for (int i = 0; i < kColumns; i++) output[i] += query * (state[i] = fmaf(key, change[i], state[i]));
    });
    return output;
  }

  __device__ void finish(int row, Columns output, const Run<bf16, kColumns>& gate) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kColumns; i++) {
      output[i] = sumDown(output[i]);
      squares += output[i] * output[i];
    }
    squares = reduceLanes<kLanesAcross>(squares, Sum{});
    if (lane_ == 0) shared_.squares[warp_] = squares;
    __syncthreads();
    const Run<float, kWarps> warps = shared_.squares;
    const float inverse = rsqrtf((warps[0] + warps[1] + warps[2] + warps[3]) / kSize + op_.norm.epsilon);
#pragma unroll
    for (int i = 0; i < kColumns; i++) {
      const float height = op_.gateActivation == DeltaOp::silu ? float(gate[i]) : 1;
      output[i] *= inverse * gains_[i] * height * sigmoidOf(gate[i]);
    }
    if (down_ == 0) storeRun(op_.output.row<bf16>(sequence_.firstRow + row) + head_ * kSize + column_, output);
  }

  const DeltaOp& op_;
  const Step& step_;
  const Sequence sequence_;
  const int head_;
  Shared& shared_;
  const int warp_ = uniform(threadIdx.x / kWarp), lane_ = threadIdx.x % kWarp;
  const int channel_ = lane_ % kChannelLanes * kLaneChannels;
  const int down_ = lane_ / kLanesAcross, column_ = (warp_ * kLanesAcross + lane_ % kLanesAcross) * kColumns;
  Columns state_[kKeys] = {};
  Channels recent_[kDeltaRecentRows] = {};
  Run<float, kLaneChannels> weights_[kDeltaTaps];  // the taps, or the decays' biases and then their rate
  Columns gains_;
};

template <int kSize>
__global__ void __launch_bounds__(kWarps* kWarp) recur(const __grid_constant__ Parameters parameters) {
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
