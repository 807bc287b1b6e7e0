// One head's chunk in shared memory: its convolved queries, keys and values, its betas, and its summed log decays.
#pragma once

#include "cuda/delta/chunk.cuh"
#include "cuda/reduce.cuh"

namespace octavo::cuda {

constexpr int kPrepareWarps = 8;
constexpr int kPrepareThreads = kPrepareWarps * kWarp;

struct ChunkPlace {
  int head;
  int firstRow;
  int rows;        // those after them get no beta and no decay, and so change nothing
  bool continues;  // the rows before it are its sequence's
  int state;
};

template <int kSize, bool kByChannel>
class ChunkInputs {
 public:
  // The whole block must call.
  __device__ void load(const DeltaOp& op, const ChunkPlace& place) {
#pragma unroll
    for (int part = 0; part < kDeltaParts; part++) copyRaw(op, place, part);
    if (threadIdx.x < kChunkRows) {
      const bool live = threadIdx.x < place.rows;
      betas[threadIdx.x] = live ? sigmoidOf(op.beta.row<bf16>(place.firstRow + threadIdx.x)[place.head]) : 0;
    }
    if constexpr (kByChannel) {
      sumChannelDecays(op, place);
    } else if (threadIdx.x / kWarp == kPrepareWarps - 1) {
      sumDecays(op, place);
    }
    awaitAllCopies();
    __syncthreads();
#pragma unroll 1
    for (int part = 0; part < kDeltaParts; part++) convolve(op, place.head, part);
    __syncthreads();
  }

  // Of an even channel and the next.
  __device__ float2 logDecays(int row, int channel) const {
    if constexpr (kByChannel) return reinterpret_cast<const float2&>(logDecays_[row][channel]);
    return {logDecays_[row][0], logDecays_[row][0]};
  }
  __device__ float logDecayAt(int row, int channel = 0) const { return logDecays_[row][kByChannel ? channel : 0]; }

  __device__ uint4 piece(int part, int row, int channel) const {
    return reinterpret_cast<const uint4&>(parts_[part][row][channel]);
  }

  __device__ void loadFragment(Fragment& fragment, int part, int row, int channel) const {
    const int lane = threadIdx.x % kWarp;
    loadMatrices(fragment, sharedAddress(&parts_[part][row + lane % 16][channel + lane / 16 * 8]));
  }
  // Its rows are channels.
  __device__ void loadTransposed(Fragment& fragment, int part, int row, int channel) const {
    const int lane = threadIdx.x % kWarp;
    loadMatricesTransposed(fragment,
                           sharedAddress(&parts_[part][row + lane / 16 * 8 + lane % 8][channel + (lane & 8)]));
  }

  float betas[kChunkRows];

 private:
  static constexpr int kPieces = kSize / 8;
  static constexpr int kRawRows = kDeltaRecentRows + kChunkRows;
  static constexpr int kThreadRows = 4;
  static constexpr int kPadded = kSize + 8;  // puts neighbouring rows in different banks

  __device__ void copyRaw(const DeltaOp& op, const ChunkPlace& place, int part) {
    const Tensor& input = op.inputOf(part);
    const int channel = threadIdx.x % kPieces * 8;
    const bf16* first = input.row<bf16>(place.firstRow) + op.columnOf(part, place.head) + channel;
#pragma unroll
    for (int i = 0; i < ceilDivide(kChunkRows * kPieces, kPrepareThreads); i++) {
      const int row = (i * kPrepareThreads + threadIdx.x) / kPieces;
      if (row >= kChunkRows) break;
      const bool live = row < place.rows;
      copyOrZero(sharedAddress(&parts_[part][kDeltaRecentRows + row][channel]), first + (live ? row : 0) * input.stride,
                 live);
    }
    const int row = threadIdx.x / kPieces;
    if (row >= kDeltaRecentRows) return;
    const bf16* earlier = place.continues
                              ? first + (row - kDeltaRecentRows) * input.stride
                              : recentInput<kSize>(op, max(place.state, 0), place.head, row, part) + channel;
    copyOrZero(sharedAddress(&parts_[part][row][channel]), earlier, place.continues || place.state >= 0);
  }

  // A lane has two rows.
  __device__ void sumDecays(const DeltaOp& op, const ChunkPlace& place) {
    const int lane = threadIdx.x % kWarp;
    const float rate = decayRate(op, place.head), bias = op.decayBias.row<float>(0)[place.head];
    float own[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int row = 2 * lane + i;
      const float raw = op.decay.row<bf16>(place.firstRow + min(row, place.rows - 1))[place.head];
      own[i] = row < place.rows ? logDecay(rate, raw + bias) : 0;
    }
    float sum = own[0] + own[1];
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane >= distance) sum += earlier;
    }
    logDecays_[2 * lane][0] = sum - own[1];
    logDecays_[2 * lane + 1][0] = sum;
  }

  // A thread has two channels of a fragment's rows, and learns the sums of earlier fragments from their last rows.
  __device__ void sumChannelDecays(const DeltaOp& op, const ChunkPlace& place) {
    const int channel = threadIdx.x % (kSize / 2) * 2, first = threadIdx.x / (kSize / 2) * kFragmentSize;
    const bool works = first < kChunkRows;
    const auto at = [&](int row) -> float2& { return reinterpret_cast<float2&>(logDecays_[row][channel]); };
    float2 sums[kFragmentSize], earlier = {};
    if (works) {
      const int column = place.head * kSize + channel;
      const float rate = decayRate(op, place.head);
      const auto bias = loadRun<2>(op.decayBias.row<float>(0) + column);
      float2 sum = {};
#pragma unroll
      for (int i = 0; i < kFragmentSize; i++) {
        const auto raw = loadRun<2>(op.decay.row<bf16>(place.firstRow + min(first + i, place.rows - 1)) + column);
        const float liveRate = first + i < place.rows ? rate : 0;
        sum.x += logDecay(liveRate, float(raw[0]) + bias[0]);
        sum.y += logDecay(liveRate, float(raw[1]) + bias[1]);
        sums[i] = sum;
      }
      at(first) = sum;
    }
    __syncthreads();
    for (int row = 0; works && row < first; row += kFragmentSize) earlier = Sum{}(earlier, at(row));
    __syncthreads();
    if (!works) return;
#pragma unroll
    for (int i = 0; i < kFragmentSize; i++) at(first + i) = Sum{}(earlier, sums[i]);
  }

  // In place. A thread has eight channels of a few rows.
  __device__ void convolve(const DeltaOp& op, int head, int part) {
    const int channel = threadIdx.x % kPieces * 8, first = threadIdx.x / kPieces * kThreadRows;
    const bool works = kPieces * kChunkRows / kThreadRows == kPrepareThreads || first < kChunkRows;
    Run<float, 8> values[kThreadRows] = {};
    if (works) {
#pragma unroll
      for (int half = 0; half < 8; half += 4) {
        Run<float, 4> taps[kDeltaTaps];
#pragma unroll
        for (int tap = 0; tap < kDeltaTaps; tap++) {
          taps[tap] = loadRun<4>(op.convolution.row<float>(tap) + op.channelOf(part, head) + channel + half);
        }
#pragma unroll
        for (int raw = 0; raw < kDeltaRecentRows + kThreadRows; raw++) {
          const auto pairs = reinterpret_cast<const Run<uint32_t, 4>&>(parts_[part][first + raw][channel]);
          const float2 low = unpackPair(pairs[half / 2]), high = unpackPair(pairs[half / 2 + 1]);
          const float inputs[4] = {low.x, low.y, high.x, high.y};
#pragma unroll
          for (int i = 0; i < 4 * kDeltaTaps; i++) {
            const int tap = i / 4, row = raw - tap;
            if (row >= 0 && row < kThreadRows) values[row][half + i % 4] += taps[tap][i % 4] * inputs[i % 4];
          }
        }
      }
    }
    __syncthreads();
    if (!works) return;
#pragma unroll
    for (int row = 0; row < kThreadRows; row++) {
      activate(values[row], part);
      storeRun(&parts_[part][first + row][channel], values[row]);
    }
  }

  __device__ static void activate(Run<float, 8>& values, int part) {
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] = quickGate(values[i], true);
    if (part == kDeltaValue) return;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) squares += values[i] * values[i];
    const float factor = lengthFactor<kSize>(part, reduceLanes<kPieces>(squares, Sum{}));
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] *= factor;
  }

  alignas(16) bf16 parts_[kDeltaParts][kRawRows][kPadded];
  alignas(16) float logDecays_[kChunkRows][kByChannel ? kPadded : 1];
};

}  // namespace octavo::cuda
