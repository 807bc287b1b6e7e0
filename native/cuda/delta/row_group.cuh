// What the recurrent form does before and after the state, for a few rows of one head at once. A warp takes one vector
// at a time, and a lane four of its channels.
#pragma once

#include "cuda/delta/gates.cuh"
#include "cuda/delta/slot.cuh"
#include "cuda/reduce.cuh"

namespace octavo::cuda {

constexpr int kGroupRows = 8;
constexpr int kRecurrentThreads = kGroupRows * kWarp;

using Four = Run<float, 4>;

template <int kSize>
struct alignas(16) PreparedRow {
  float vectors[kDeltaParts][kSize];
  float decays[kSize];
  float answers[kSize];  // Sᵀq
  float beta;
};

// In shared memory. Rows count from the first that the block takes.
template <int kSize>
class RowGroup {
 public:
  // The whole block calls each of these, and synchronises between them.
  __device__ void requestEarly(const DeltaOp& op, int head, int slot) {
    const int vector = threadIdx.x / kWarp, channel = ownChannel();
    if (vector < kDeltaParts) {
#pragma unroll
      for (int tap = 0; tap < kDeltaTaps; tap++) {
        copyOrZero(sharedAddress(taps_[vector][tap] + channel),
                   op.convolution.row<float>(tap) + op.channelOf(vector, head) + channel);
      }
    } else if (vector == kDeltaParts) {
      const float* biases = op.decayBias.row<float>(0);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        copyWord(sharedAddress(biases_ + channel + i),
                 biases + (op.decaysByChannel() ? head * kSize + channel + i : head));
      }
      copyWord(sharedAddress(&decayLog_), op.decayLog.row<float>(0) + head);
      copyOrZero(sharedAddress(gains_ + channel), op.norm.weight.row<float>(0) + channel);
    }
    if (threadIdx.x >= kDeltaRecentRows * kRowPieces) return;
    copyOrZero(sharedAddress(window_) + threadIdx.x * sizeof(uint4),
               recentInput<kSize>(op, max(slot, 0), head, 0, 0) + threadIdx.x * 8, slot >= 0);
  }

  // A warp asks for each row. `stepRow` is where the group starts in the step.
  __device__ void request(const DeltaOp& op, int head, int stepRow, int first, int count) {
    const int index = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, row = stepRow + index;
    if (index >= count) return;
    __syncwarp();  // it has finished the row that was here
    const auto copy = [&](bf16* target, const Tensor& input, int part) {
      if (lane < kSize / 8)
        copyOrZero(sharedAddress(target + 8 * lane), input.row<bf16>(row) + op.columnOf(part, head) + 8 * lane);
    };
#pragma unroll
    for (int part = 0; part < kDeltaParts; part++) copy(windowAt(first + index)[part], op.inputOf(part), part);
    copy(gates_[index], op.gate, kDeltaValue);
    if (op.decaysByChannel()) copy(decays_[index], op.decay, kDeltaValue);
    // These are not aligned, so the word that holds each is copied.
    if (lane < 2) copyWord(sharedAddress(&singles_[index][lane]), wordAround(singleOf(op, lane, row, head)));
  }

  __device__ void prepare(const DeltaOp& op, int head, int stepRow, int first, int count) {
    const int warp = uniform(threadIdx.x / kWarp), vector = warp % 4;
#pragma unroll 1
    for (int index = warp / 4; index < count; index += kGroupRows / 4) {
      PreparedRow<kSize>& row = rows[index];
      if (vector < kDeltaParts) {
        storeRun(row.vectors[vector] + ownChannel(), convolve(first + index, vector));
        continue;
      }
      const auto single = [&](int which) -> float {
        return singles_[index][which][reinterpret_cast<uintptr_t>(singleOf(op, which, stepRow + index, head)) / 2 % 2];
      };
      const float decay = single(1);
      row.beta = sigmoidOf(single(0));
      storeRun(row.decays + ownChannel(),
               decaysOf(op.decaysByChannel() ? widen(decays_[index]) : Four{decay, decay, decay, decay}));
    }
  }

  // A warp normalises and gates each row's answers.
  __device__ void finish(const DeltaOp& op, int head, int stepRow, int index) const {
    Four output = loadRun<4>(rows[index].answers + ownChannel());
    const Four gate = widen(gates_[index]), gains = loadRun<4>(gains_ + ownChannel());
    const float inverse = rsqrtf(sumSquares(output) / kSize + op.norm.epsilon);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      output[i] *= inverse * gains[i] * sigmoidOf(gate[i]) * (op.gateActivation == DeltaOp::silu ? gate[i] : 1);
    }
    storeRun(op.output.row<bf16>(stepRow + index) + head * kSize + ownChannel(), output);
  }

  // What the convolution needs after `row`.
  __device__ void saveRecent(const DeltaOp& op, int head, int slot, int row) {
    if (threadIdx.x >= kDeltaRecentRows * kRowPieces) return;
    const auto* pieces =
        reinterpret_cast<const uint4*>(windowAt(row + 1 - kDeltaRecentRows + threadIdx.x / kRowPieces));
    reinterpret_cast<uint4*>(recentInput<kSize>(op, slot, head, 0, 0))[threadIdx.x] = pieces[threadIdx.x % kRowPieces];
  }

  PreparedRow<kSize> rows[kGroupRows];

 private:
  static constexpr int kRowPieces = kDeltaParts * kSize / 8;
  static constexpr int kWindowRows = 2 * kGroupRows;

  // With a small head, several lanes do the same.
  __device__ static int ownChannel() { return threadIdx.x * 4 % kSize; }

  // The row's beta, or its decay if the head has only one.
  __device__ static const bf16* singleOf(const DeltaOp& op, int which, int row, int head) {
    return (which == 0 ? op.beta.row<bf16>(row) : op.decay.row<bf16>(row)) + head;
  }
  __device__ static const void* wordAround(const bf16* value) {
    return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(value) & ~uintptr_t{3});
  }

  __device__ auto windowAt(unsigned row) { return window_[(row + kDeltaRecentRows) % kWindowRows]; }

  __device__ static Four widen(const bf16* vector) {
    const auto pairs = loadRun<2>(reinterpret_cast<const uint32_t*>(vector + ownChannel()));
    const float2 low = unpackPair(pairs[0]), high = unpackPair(pairs[1]);
    return {low.x, low.y, high.x, high.y};
  }

  __device__ static float sumSquares(const Four& own) {
    return reduceLanes<kSize / 4>(own[0] * own[0] + own[1] * own[1] + own[2] * own[2] + own[3] * own[3], Sum{});
  }

  __device__ Four convolve(int row, int part) {
    Four values = {};
#pragma unroll
    for (int tap = 0; tap < kDeltaTaps; tap++) {
      const Four inputs = widen(windowAt(row - kDeltaRecentRows + tap)[part]),
                 weights = loadRun<4>(taps_[part][tap] + ownChannel());
#pragma unroll
      for (int i = 0; i < 4; i++) values[i] += weights[i] * inputs[i];
    }
#pragma unroll
    for (int i = 0; i < 4; i++) values[i] *= sigmoidOf(values[i]);
    if (part == kDeltaValue) return values;
    const float factor = lengthFactor<kSize>(part, sumSquares(values));
#pragma unroll
    for (int i = 0; i < 4; i++) values[i] *= factor;
    return values;
  }

  __device__ Four decaysOf(const Four& raw) const {
    const Four biases = loadRun<4>(biases_ + ownChannel());
    Four decays;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float log = logDecay(__expf(decayLog_), raw[i] + biases[i]), x = log / kLog2E;
      // The quick exponential leans one way near 1, which would add up over the rows that a weak decay keeps.
      decays[i] = x > -1.f / 32 ? 1 + x * (1 + x * (1.f / 2 + x * (1.f / 6))) : fastExp2(log);
    }
    return decays;
  }

  float taps_[kDeltaParts][kDeltaTaps][kSize], biases_[kSize], gains_[kSize];
  bf16 window_[kWindowRows][kDeltaParts][kSize];  // a ring of the convolution's inputs
  bf16 gates_[kGroupRows][kSize], decays_[kGroupRows][kSize];
  bf16 singles_[kGroupRows][2][2];
  float decayLog_;
};

}  // namespace octavo::cuda
